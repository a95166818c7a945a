#include "onnx/attention_function.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "cpu/thread_pool.hpp"
#include "foveal/trace.hpp"

namespace foveal::onnx {
namespace {

using enum DType;

constexpr double kHidden = -std::numeric_limits<double>::infinity();
constexpr double kSecondsPerProduct = 0.3e-9;

/// The index broadcasts over the axes that are missing or have one entry.
std::byte* address(const Tensor& t, const std::array<int64_t, 4>& index) {
  int64_t offset = 0;
  for (int axis = 0; axis < t.rank; ++axis) {
    if (t.shape[axis] != 1) offset += index[axis + 4 - t.rank] * t.strides[axis];
  }
  return static_cast<std::byte*>(t.data) + offset * stride_bytes(t.dtype);
}

double number_at(const std::byte* at, DType dtype) {
  if (dtype == boolean) return load<uint8_t>(at) != 0 ? 0 : kHidden;
  return dtype == f64 ? load<double>(at) : load_number(at, dtype);
}

void put_number(std::byte* at, DType dtype, double x) {
  dtype == f64 ? store(at, x) : store_number(at, dtype, static_cast<float>(x));
}

/// The `count` numbers along the last axis from `index` on, to every `step`th double.
void read_row(const Tensor& t, const std::array<int64_t, 4>& index, int64_t count, double* to,
              int64_t step = 1) {
  const std::byte* row = address(t, index);
  const int64_t stride = address(t, {0, 0, 0, 1}) - address(t, {});
  for (int64_t c = 0; c < count; ++c) to[c * step] = number_at(row + c * stride, t.dtype);
}

void write_row(const Tensor& t, const std::array<int64_t, 4>& index, std::span<const double> row) {
  std::byte* first = address(t, index);
  const int64_t stride = address(t, {0, 0, 0, 1}) - address(t, {});
  for (int64_t c = 0; c < std::ssize(row); ++c) put_number(first + c * stride, t.dtype, row[c]);
}

/// `sum = weights * rows`, where the rows are as long as `sum`.
void combine(std::span<const double> weights, const double* rows, std::span<double> sum) {
  std::ranges::fill(sum, 0);
  const size_t width = sum.size();
  size_t n = 0;
  for (; n + 4 <= weights.size(); n += 4, rows += 4 * width) {
    const std::array w{weights[n], weights[n + 1], weights[n + 2], weights[n + 3]};
    for (size_t c = 0; c < width; ++c) {
      sum[c] += w[0] * rows[c] + w[1] * rows[width + c] + w[2] * rows[2 * width + c] +
                w[3] * rows[3 * width + c];
    }
  }
  for (; n < weights.size(); ++n, rows += width) {
    for (size_t c = 0; c < width; ++c) sum[c] += weights[n] * rows[c];
  }
}

/// Keys or values, as [b, heads, tokens, channels].
struct Tokens {
  std::optional<Tensor> past;
  Tensor fresh;

  [[nodiscard]] int64_t past_count() const { return past ? past->shape[2] : 0; }
  [[nodiscard]] int64_t count() const { return past_count() + fresh.shape[2]; }

  void check(std::string_view name, const Tensor& q) const {
    const auto [batch, heads, tokens, channels] = fresh.shape;
    Argument(name, fresh, {}).expect_dtype({f32, f16, bf16, f64});
    if ((batch != 1 && batch != q.shape[0]) || heads < 1 || q.shape[2] % heads != 0) {
      bad_value("{} has {} sequences of {} heads, expected 1 or {} of a divisor of {}", name, batch,
                heads, q.shape[0], q.shape[2]);
    }
    if (!past) return;
    Argument(fmt::format("the past of {}", name), *past, {})
        .expect_dtype({fresh.dtype})
        .expect_shape({batch, heads, kAny, channels}, "[b, heads, past, head size]");
  }

  [[nodiscard]] Tensor present_layout() const {
    return Tensor::contiguous(nullptr, fresh.dtype,
                              {fresh.shape[0], fresh.shape[1], count(), fresh.shape[3]});
  }

  void read(int64_t sequence, int64_t head, int64_t token, double* to, int64_t step = 1) const {
    const bool is_past = token < past_count();
    read_row(is_past ? *past : fresh, {sequence, head, is_past ? token : token - past_count(), 0},
             fresh.shape[3], to, step);
  }

  void write_present(const Tensor& present) const {
    const auto [batch, heads, tokens, channels] = present.shape;
    std::vector<double> row(channels);
    for (int64_t n = 0; n < batch * heads * tokens; ++n) {
      read(n / tokens / heads, n / tokens % heads, n % tokens, row.data());
      write_row(present, {n / tokens / heads, n / tokens % heads, n % tokens, 0}, row);
    }
  }
};

class Function {
 public:
  Function(const Attention& node, const Operands& operands)
      : node_(node),
        q_(operands.q),
        k_{operands.past_key, swap_heads(operands.k)},
        v_{operands.past_value, swap_heads(operands.v)},
        scores_{operands.batch(), operands.heads(), operands.queries(), k_.count()} {
    Argument("Q", q_, {}).expect_dtype({f32, f16, bf16, f64});
    if (std::min(node.left_window_size, node.right_window_size) < -1) {
      bad_value("left_window_size and right_window_size are {} and {}, expected -1 or more",
                node.left_window_size, node.right_window_size);
    }
    k_.check("K", q_);
    v_.check("V", q_);
    if (k_.fresh.shape[3] != q_.shape[3] || v_.count() != k_.count()) {
      bad_value("K has {} tokens of head size {}, expected V's {} tokens of Q's head size {}",
                k_.count(), k_.fresh.shape[3], v_.count(), q_.shape[3]);
    }
    if (node.nonpad_kv_seqlen) broadcast("nonpad_kv_seqlen", 0, std::ssize(*node.nonpad_kv_seqlen));
    if (!node.attn_mask) return;
    const Argument mask("attn_mask", *node.attn_mask, {});
    mask.expect_dtype({boolean, f32, f16, bf16, f64});
    for (int axis = 0; axis < 3; ++axis) broadcast("attn_mask", axis, mask.size(axis - 4));
    if (node.opset >= 24 || mask.size(-1) == 1 || mask.size(-1) == k_.count()) return;
    bad_value("attn_mask has {} columns, expected 1 or {}", mask.size(-1), k_.count());
  }

  [[nodiscard]] Outputs layouts() const {
    const auto [batch, heads, queries, keys] = scores_;
    const int64_t dv = v_.fresh.shape[3];
    return {node_.q.rank == 4 ? Tensor::contiguous(nullptr, q_.dtype, {batch, heads, queries, dv})
                              : Tensor::contiguous(nullptr, q_.dtype, {batch, queries, heads * dv}),
            k_.present_layout(), v_.present_layout(),
            Tensor::contiguous(nullptr, q_.dtype, scores_)};
  }

  void run(const Outputs& outputs, const Context& context) const {
    const auto [batch, heads, queries, keys] = scores_;
    const int64_t d = q_.shape[3];
    const int64_t dv = v_.fresh.shape[3];
    ThreadPool& pool = cpu::pool_of(context);
    const double products = static_cast<double>(batch * heads * queries) * keys * (d + dv);
    const int workers = cpu::threads_worth(kSecondsPerProduct * products, pool.size());
    // A worker may not throw, so its memory comes first.
    std::vector rooms(workers,
                      Room{Row(d * keys), Row(keys * dv), Row(d), Row(keys), Row(keys), Row(dv)});
    cpu::parallel_for(pool, workers, batch * heads, 1, [&](int worker, int64_t task) {
      attend(task / scores_[1], task % scores_[1], outputs, rooms[worker]);
    });
    if (outputs.present_key) k_.write_present(*outputs.present_key);
    if (outputs.present_value) v_.write_present(*outputs.present_value);
  }

  [[nodiscard]] TracedCall traced(std::string_view why) const {
    return {.device = "cpu",
            .dtype = std::string(name(q_.dtype)),
            .b = scores_[0],
            .sq = scores_[2],
            .sk = scores_[3],
            .h = scores_[1],
            .hkv = k_.fresh.shape[1],
            .d = q_.shape[3],
            .dv = v_.fresh.shape[3],
            .reason = fmt::format("Computed unfused, by the operator's definition: {}.", why)};
  }

 private:
  using Row = std::vector<double>;

  /// One thread's memory. The keys are transposed.
  struct Room {
    Row keys;
    Row values;
    Row query;
    Row bias;
    Row scores;
    Row out;
  };

  void broadcast(std::string_view name, int axis, int64_t size) {
    if (scores_[axis] == 1) scores_[axis] = size;
    if (size == 1 || size == scores_[axis]) return;
    bad_value("{} has {} entries for the {}, expected 1 or {}", name, size,
              std::array{"sequences", "heads", "queries"}[axis], scores_[axis]);
  }

  /// The sum of all masks.
  void read_bias(int64_t sequence, int64_t head, int64_t query, Row& bias) const {
    int64_t end = std::ssize(bias);
    std::ranges::fill(bias, 0);
    if (const std::optional<Tensor>& mask = node_.attn_mask) {
      if (node_.opset >= 24 && mask->rank > 0) end = std::min(end, mask->sizes().back());
      read_row(*mask, {sequence, head, query, 0}, end, bias.data());
    }
    // In floating point no count or window overflows.
    auto position = static_cast<double>((q_.shape[1] == 1 ? 0 : query) + k_.past_count());
    if (const auto& counts = node_.nonpad_kv_seqlen) {
      const int64_t used = (*counts)[counts->size() == 1 ? 0 : sequence];
      end = std::min(end, used);
      if (!k_.past) position += static_cast<double>(used) - static_cast<double>(q_.shape[1]);
    }
    const auto side = [](int64_t size) { return size < 0 ? -kHidden : static_cast<double>(size); };
    const double first = position - side(node_.left_window_size);
    const double last = position + (node_.is_causal ? 0 : side(node_.right_window_size));
    for (int64_t key = 0; key < std::ssize(bias); ++key) {
      const auto at = static_cast<double>(key);
      if (key >= end || at < first || at > last) bias[key] = kHidden;
    }
  }

  void attend(int64_t sequence, int64_t head, const Outputs& outputs, Room& room) const {
    const auto [batch, heads, queries, keys] = scores_;
    const auto own_head = [&](const Tokens& x) { return head / (scores_[1] / x.fresh.shape[1]); };
    for (int64_t key = 0; key < keys; ++key) {
      k_.read(sequence, own_head(k_), key, room.keys.data() + key, keys);
      v_.read(sequence, own_head(v_), key, room.values.data() + key * room.out.size());
    }
    const double scale = node_.scale.value_or(1 / std::sqrt(room.query.size()));
    const int64_t asked = node_.qk_matmul_output_mode;
    const int64_t mode = asked < kScaled || asked > kNormalized ? 0 : asked;
    Row& scores = room.scores;
    for (int64_t query = 0; query < queries; ++query) {
      const auto reach = [&](Stage stage) {
        if (outputs.qk && stage == mode) write_row(*outputs.qk, {sequence, head, query, 0}, scores);
      };
      read_row(q_, {sequence, query, head, 0}, q_.shape[3], room.query.data());
      for (double& x : room.query) x *= scale;
      combine(room.query, room.keys.data(), scores);
      reach(kScaled);
      if (const double cap = node_.softcap; cap != 0) {
        for (double& x : scores) x = cap * std::tanh(x / cap);
      }
      reach(kCapped);
      read_bias(sequence, head, query, room.bias);
      std::ranges::transform(scores, room.bias, scores.begin(), std::plus());
      reach(kMasked);
      if (std::ranges::all_of(room.bias, [](double x) { return x == kHidden; })) {
        std::ranges::fill(scores, 0);
      } else {
        const double top = std::ranges::max(scores);
        double total = 0;
        for (double& x : scores) total += x = x == kHidden ? 0 : std::exp(x - top);
        for (double& x : scores) x *= 1 / total;
      }
      reach(kNormalized);
      combine(scores, room.values.data(), room.out);
      write_row(outputs.output, {sequence, query, head, 0}, room.out);
    }
  }

  const Attention& node_;
  Tensor q_;
  Tokens k_;
  Tokens v_;
  /// Their shape, which a mask may widen.
  std::array<int64_t, 4> scores_;
};

}  // namespace

Outputs function_layouts(const Attention& node, const Operands& operands) {
  return Function(node, operands).layouts();
}

void run_function(const Attention& node, const Operands& operands, const Outputs& outputs,
                  std::string_view why, const Context& context) {
  const Function function(node, operands);
  function.run(outputs, context);
  if (is_tracing()) trace_call(function.traced(why));
}

void cast_mask(const Tensor& from, const Tensor& to) {
  const Argument mask("attn_mask", from, {});
  mask.expect_dtype({f32, f16, bf16, f64});
  const int64_t heads = mask.size(-3);
  const int64_t queries = mask.size(-2);
  std::vector<double> row(mask.size(-1));
  for (int64_t n = 0; n < mask.size(-4) * heads * queries; ++n) {
    const std::array<int64_t, 4> index{n / queries / heads, n / queries % heads, n % queries, 0};
    read_row(from, index, std::ssize(row), row.data());
    write_row(to, index, row);
  }
}

}  // namespace foveal::onnx
