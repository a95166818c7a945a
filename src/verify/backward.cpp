#include "verify/backward.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "reference/backward.hpp"

namespace foveal::verify {
namespace {

/// In scores times channels.
constexpr int64_t kMostWork = int64_t{1} << 24;
/// Below this count a mean is mostly chance.
constexpr int kElementsForMean = 256;

void keep_differentiable(Case& c) {
  if (is_quantized(c.dtype)) c.dtype = DType::bf16;
  if (is_quantized(c.k_dtype) || is_quantized(c.v_dtype)) c.k_dtype = c.v_dtype = c.dtype;
  if (c.cache == Cache::paged) c.cache = Cache::partial;
  c.scales = Scales::none;
  c.indices = c.extra = c.rotary = std::nullopt;
  c.qkv_bias = {};
}

void shrink(Case& c) {
  while (int64_t{c.batch} * c.queries * c.keys * c.heads * (c.d + c.dv) > kMostWork) {
    if (c.heads > 4 * c.kv_heads) {
      c.heads = c.kv_heads * (c.heads / c.kv_heads / 2);
    } else {
      int& longer = 2 * c.queries > c.keys ? c.queries : c.keys;
      longer = longer * 2 / 3;
    }
  }
  for (int& length : c.q_lengths) length = std::min(length, c.queries);
  for (int& length : c.k_lengths) length = std::min(length, c.keys);
}

/// Padding rows stay poison.
void fill_incoming(const BackwardProblem& p, Random random) {
  for (int index = 0; index < p.batch; ++index) {
    const Sequence s = sequence_of(p, index);
    for (int row = 0; row < s.queries * p.heads; ++row) {
      const Slot slot = query_slot(p, s, row / p.heads);
      const int head = row % p.heads;
      for (int c = 0; c < p.dv; ++c) {
        store_number(p.d_out.row(slot, head) + c * p.d_out.channel_stride, p.d_out.dtype,
                     random.normal());
      }
      if (p.d_lse) store(p.d_lse.at(slot.outer, slot.token, head), random.normal());
    }
  }
}

/// Holds each row of each gradient against the reference. Gradients are sums that cancel, so the
/// bound is the larger of the contract's tolerance and the noise in the row's terms.
class GradientJudge {
 public:
  explicit GradientJudge(const Sample& sample)
      : layouts_(*sample.gradients),
        p_(validate(sample.call, layouts_)),
        tolerance_(std::max({tolerance(p_.q.dtype), tolerance(p_.k.dtype), tolerance(p_.v.dtype)})),
        exact_(differentiate_exactly(p_, tolerance_)) {}

  Finding operator()(const Results& results) const {
    Finding finding;
    const std::vector wanted = exact_.written(p_);
    size_t index = 0;
    for_each_written(layouts_, [&](std::string_view name, const Tensor& layout) {
      const Output& output = results.gradients.at(index);
      if (has_stray_writes(output, layout)) {
        finding.failure += fmt::format("\n  memory around {} was written", name);
      }
      judge(name, output.view(layout), *wanted[index++], finding);
    });
    return finding;
  }

 private:
  /// As a share of the bound. A row that no term reaches has to be exactly 0.
  [[nodiscard]] double error_of(const Tensor& got, const ExactGradient& want, int64_t row) const {
    double error = 0;
    double size = 0;
    double got_size = 0;
    for (int64_t n = row * want.width; n < (row + 1) * want.width; ++n) {
      const double x = load_number(element_of(got, n), got.dtype);
      error += (x - want.values[n]) * (x - want.values[n]);
      size += want.values[n] * want.values[n];
      got_size += x * x;
    }
    if (!std::isfinite(size + got_size)) {
      return std::isfinite(size) == std::isfinite(got_size) ? 0 : kInfinity;
    }
    if (error == 0) return 0;
    if (size == 0 && want.squared_noise[row] == 0) return kInfinity;
    const double least = got.dtype == DType::f16 ? 0x1p-12 : 0x1p-100;
    size = std::max(size, least * least * want.width);
    return std::sqrt(error / std::max(tolerance_ * tolerance_ * size, want.squared_noise[row]));
  }

  void judge(std::string_view name, const Tensor& got, const ExactGradient& want,
             Finding& finding) const {
    const double allowance = 4 + 4 / std::sqrt(want.width);
    const int64_t rows = std::ssize(want.squared_noise);
    int64_t wrong = 0;
    int64_t counted = 0;
    double total = 0;
    std::string example;
    for (int64_t row = 0; row < rows; ++row) {
      const double error = error_of(got, want, row);
      if (error > allowance && wrong++ == 0) {
        example = fmt::format(
            "row {} is off by {:.3g} times the tolerance, and starts with {:.6g}, "
            "expected {:.6g}",
            row, error, load_number(element_of(got, row * want.width), got.dtype),
            want.values[row * want.width]);
      }
      total += error;
      counted += want.squared_noise[row] > 0 ? 1 : 0;
    }
    if (wrong > 0) {
      finding.failure +=
          fmt::format("\n  {} of {} rows of {} are wrong: {}", wrong, rows, name, example);
    } else if (counted * want.width >= kElementsForMean) {
      const double mean = total / static_cast<double>(counted);
      finding.error = std::max(finding.error, mean);
      if (mean <= 1) return;
      finding.failure +=
          fmt::format("\n  the mean error of {} is {:.3g} times the tolerance", name, mean);
    }
  }

  Gradients layouts_;
  BackwardProblem p_;
  double tolerance_;
  ExactGradients exact_;
};

std::shared_ptr<const Problem> pose(const Sample& sample, const Place& place) {
  if (!sample.gradients) return nullptr;
  Gradients placed = *sample.gradients;
  placed.out = place(placed.out);
  if (placed.lse) placed.lse = place(*placed.lse);
  for_each_written(placed, [&](std::string_view /*name*/, Tensor& array) { array = place(array); });
  return std::make_shared<BackwardProblem>(validate(placed_call(sample.call, place), placed));
}

}  // namespace

Sample backward_sample(Case c) {
  keep_differentiable(c);
  shrink(c);
  const bool has_lse_gradient = std::exchange(c.lse, true);
  Sample sample(c);
  sample.spec.lse = has_lse_gradient;
  const Call& call = sample.call;
  attention(call);

  const auto shape_of = [](const Tensor& t) { return Shape(t.sizes().begin(), t.sizes().end()); };
  const auto incoming = [&](const Tensor& like, Layout layout) {
    return sample.memory.input(like.dtype, shape_of(like), layout, c.offset);
  };
  const auto written = [&](const Tensor& like, DType dtype, Layout layout) {
    return sample.memory.output(dtype, shape_of(like), layout, c.offset);
  };
  Gradients gradients{.out = incoming(*call.out, c.out_layout),
                      .q = written(call.q, c.dtype, c.q_layout),
                      .k = written(call.k, c.k_dtype, c.kv_layout),
                      .v = written(call.v, call.v.dtype, c.kv_layout)};
  if (has_lse_gradient) gradients.lse = incoming(*call.lse, c.option_layout);
  if (c.seed % 4 != 3) {
    if (call.bias) gradients.bias = written(*call.bias, DType::f32, c.option_layout);
    if (call.sinks) gradients.sinks = written(*call.sinks, DType::f32, c.option_layout);
  }
  fill_incoming(validate(call, gradients), Random(c.seed + 1));
  sample.gradients = gradients;
  return sample;
}

Examiner backward_examiner() {
  return {
      pose,
      [](const Sample& sample, int64_t /*effort*/) { return std::function(GradientJudge(sample)); },
      [](const Case& c) { return backward_sample(c); }};
}

}  // namespace foveal::verify
