// The gradients in float64. This file is the definition that every backward route is judged
// against.
#include "reference/backward.hpp"

#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/read_biased.hpp"
#include "reference/scores.hpp"
#include "reference/wide_inputs.hpp"

namespace foveal {
namespace {

using Vector = std::vector<double>;

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

/// One row of an operand.
struct Operand {
  Vector x;
  double norm = 0;

  Operand(const Rows& rows, Slot slot, int head, int width) : x(width) {
    read_biased<double>(rows, {}, slot, head, x);
    norm = std::sqrt(dot(x, x));
  }
};

ExactGradient zeros(int64_t rows, int width) { return {Vector(rows * width), width, Vector(rows)}; }

/// Adds `factor * operand`, where `factor` is uncertain by `noise`.
void add(ExactGradient& to, int64_t row, double factor, double noise, const Operand& operand) {
  double* sums = &to.values[row * to.width];
  for (int c = 0; c < to.width; ++c) sums[c] += factor * operand.x[c];
  to.squared_noise[row] += noise * noise * operand.norm * operand.norm;
}

void add(ExactGradient& to, int64_t row, double term, double noise) {
  to.values[row] += term;
  to.squared_noise[row] += noise * noise;
}

int64_t row_number(const Rows& rows, Slot slot, int head, int heads) {
  return (int64_t{slot.outer} * rows.token_count + slot.token) * heads + head;
}

int64_t bias_number(const BackwardProblem& p, const std::array<int, 4>& at) {
  int64_t number = 0;
  for (int axis = 0; axis < 4; ++axis) {
    number = number * p.bias_shape[axis] + (p.bias_shape[axis] == 1 ? 0 : at[axis]);
  }
  return number;
}

double lse_gradient(const BackwardProblem& p, Slot slot, int head) {
  if (!p.d_lse) return 0;
  const std::byte* at = p.d_lse.at(slot.outer, slot.token, head);
  return p.d_lse.dtype == DType::f64 ? load<double>(at) : load<float>(at);
}

/// A row's softmax over the keys that it sees.
struct Softmax {
  Vector capped;
  Vector scores;
  Vector weights;
  double sink_weight = 0;
  /// The weighted mean of the scores' magnitudes, which their rounding follows.
  double score_size = 0;
};

double unswamped(double score) { return std::abs(score) < kSwampingBias / 2 ? std::abs(score) : 0; }

/// The rows of one sequence and key head.
class HeadGradients {
 public:
  HeadGradients(const BackwardProblem& p, const Sequence& s, int kv_head, double rounding,
                ExactGradients& sums)
      : p_(p), s_(s), kv_head_(kv_head), rounding_(rounding), sums_(sums) {
    for (int key = 0; key < s.keys; ++key) {
      keys_.emplace_back(p.k, key_slot(p, s, key), kv_head, p.d);
      values_.emplace_back(p.v, key_slot(p, s, key), kv_head, p.dv);
    }
  }

  void add_row(int query, int head) {
    const Slot slot = query_slot(p_, s_, query);
    const Operand q(p_.q, slot, head, p_.d);
    const Operand d_out(p_.d_out, slot, head, p_.dv);
    const double d_lse = lse_gradient(p_, slot, head);
    const std::vector<int> seen = keys_seen(p_, s_, query, head);
    const Softmax softmax = softmax_of(q, seen, query, head);
    Vector out(p_.dv);
    Vector factors;
    for (size_t n = 0; n < seen.size(); ++n) {
      const double kept =
          softmax.weights[n] * factors.emplace_back(dropout_factor(p_, s_, query, head, seen[n]));
      for (int c = 0; c < p_.dv; ++c) out[c] += kept * values_[seen[n]].x[c];
    }
    const double delta = dot(d_out.x, out) - d_lse;
    // Below its normal numbers f16 has a fixed step.
    const double least_out = p_.q.dtype == DType::f16 ? 0x1p-14 : 0;
    const double delta_size =
        d_out.norm * std::max(std::sqrt(mean_square(out)), least_out) + std::abs(d_lse);

    const int64_t q_row = row_number(p_.q, slot, head, p_.heads);
    double shared_noise = 0;
    for (size_t n = 0; n < seen.size(); ++n) {
      const Operand& k = keys_[seen[n]];
      const Operand& v = values_[seen[n]];
      const double weight = std::isfinite(delta) ? softmax.weights[n] : NAN;
      const double d_score = weight * (factors[n] * dot(d_out.x, v.x) - delta);
      const double capped = p_.softcap == 0 ? 0 : softmax.capped[n] / p_.softcap;
      const double d_dot = d_score * (1 - capped * capped) * p_.scale;

      const double weight_noise = weight * rounding_of(softmax, n, q.norm * k.norm);
      const double noise =
          weight_noise * (factors[n] * d_out.norm * v.norm / std::sqrt(p_.dv) + delta_size);
      const int64_t k_row = row_number(p_.k, key_slot(p_, s_, seen[n]), kv_head_, p_.kv_heads);
      add(sums_.v, k_row, weight * factors[n], weight_noise * factors[n], d_out);
      add(sums_.k, k_row, d_dot, noise * p_.scale, q);
      add(sums_.q, q_row, d_dot, noise * p_.scale, k);
      if (p_.d_bias) {
        add(sums_.bias, bias_number(p_, {s_.index, head, query, seen[n]}), d_score, noise);
      }
      shared_noise += weight_noise * delta_size * p_.scale * k.norm;
    }
    // An error in delta is the same for all keys, and so does not average out.
    sums_.q.squared_noise[q_row] += shared_noise * shared_noise;
    if (p_.d_sinks && p_.sinks.number(head) != kHidden) {
      const double exponent = softmax.score_size + std::abs(p_.sinks.number(head));
      const double rounding = std::max(rounding_, kScoreRounding * exponent);
      add(sums_.sinks, head, -softmax.sink_weight * delta,
          softmax.sink_weight * delta_size * rounding);
    }
  }

 private:
  [[nodiscard]] Softmax softmax_of(const Operand& q, const std::vector<int>& seen, int query,
                                   int head) const {
    Softmax softmax;
    const double sink = p_.sinks ? p_.sinks.number(head) : kHidden;
    double top = sink;
    for (const int key : seen) {
      softmax.capped.push_back(capped_score(p_, q.x, keys_[key].x));
      softmax.scores.push_back(with_biases(softmax.capped.back(), p_, s_, query, head, key));
      top = std::max(top, softmax.scores.back());
    }
    double total = std::exp(sink - top);
    for (const double score : softmax.scores) {
      total += softmax.weights.emplace_back(std::exp(score - top));
    }
    for (size_t n = 0; n < seen.size(); ++n) {
      softmax.weights[n] /= total;
      softmax.score_size += softmax.weights[n] * unswamped(softmax.scores[n]);
    }
    softmax.sink_weight = std::exp(sink - top) / total;
    return softmax;
  }

  /// The relative error of a weight. f32 loses some of the dot product and of each large exponent.
  [[nodiscard]] double rounding_of(const Softmax& softmax, size_t n, double norms) const {
    if (rounding_ == 0 || softmax.weights[n] == 0) return 0;
    const double exponent =
        std::max({softmax.score_size, unswamped(softmax.scores[n]), -std::log(softmax.weights[n])});
    const double product = std::abs(p_.scale) * norms / std::sqrt(p_.d);
    return std::max({rounding_, kScoreRounding * exponent, kProductRounding * product});
  }

  const BackwardProblem& p_;
  const Sequence& s_;
  int kv_head_;
  double rounding_;
  ExactGradients& sums_;
  std::vector<Operand> keys_;
  std::vector<Operand> values_;
};

}  // namespace

std::vector<const ExactGradient*> ExactGradients::written(const BackwardProblem& p) const {
  std::vector all{&q, &k, &v};
  if (p.d_bias) all.push_back(&bias);
  if (p.d_sinks) all.push_back(&sinks);
  return all;
}

ExactGradients differentiate_exactly(const BackwardProblem& p, double rounding,
                                     InterruptCheck* interrupt) {
  const int64_t key_rows = int64_t{p.k.outer_count} * p.k.token_count * p.kv_heads;
  const int64_t biases =
      std::accumulate(p.bias_shape, p.bias_shape + 4, int64_t{1}, std::multiplies<>());
  ExactGradients sums{zeros(p.query_tokens() * p.heads, p.d), zeros(key_rows, p.d),
                      zeros(key_rows, p.dv), zeros(biases, 1), zeros(p.heads, 1)};
  for (int index = 0; index < p.batch; ++index) {
    const Sequence s = sequence_of(p, index);
    for (int kv_head = 0; kv_head < p.kv_heads; ++kv_head) {
      HeadGradients rows(p, s, kv_head, rounding, sums);
      for (int head = kv_head * p.group(); head < (kv_head + 1) * p.group(); ++head) {
        for (int query = 0; query < s.queries; ++query) {
          if (interrupt != nullptr && interrupt->is_due()) interrupt->run();
          rows.add_row(query, head);
        }
      }
    }
  }
  return sums;
}

std::byte* element_of(const Tensor& t, int64_t number) {
  int64_t offset = 0;
  for (int axis = t.rank - 1; axis >= 0; number /= t.shape[axis--]) {
    offset += number % t.shape[axis] * t.strides[axis];
  }
  return static_cast<std::byte*>(t.data) + offset * stride_bytes(t.dtype);
}

void reference_backward(const Call& call, const Gradients& gradients, const Context& context) {
  if (call.q.device.kind != DeviceKind::cpu) {
    bad_value("q is on {}, expected cpu for the reference", name(call.q.device));
  }
  Gradients narrow = gradients;
  if (call.q.dtype == DType::f64) narrow.out = as_f32(gradients.out);
  if (gradients.lse) narrow.lse = as_f32(*gradients.lse);
  BackwardProblem p = validate(as_f32(call), narrow, Precision::f64);
  const WideInputs wide(call, p);
  p.d_out.dtype = gradients.out.dtype;
  if (gradients.lse) p.d_lse.dtype = gradients.lse->dtype;
  InterruptCheck interrupt(context);
  ExactGradients exact = differentiate_exactly(p, 0, &interrupt);
  for (double& x : exact.q.values) x *= wide.query_factor();
  const std::vector written = exact.written(p);
  auto next = written.begin();
  for_each_written(gradients, [&](std::string_view /*name*/, const Tensor& to) {
    const Vector& values = (*next++)->values;
    for (int64_t n = 0; n < std::ssize(values); ++n) store(element_of(to, n), values[n]);
  });
}

}  // namespace foveal
