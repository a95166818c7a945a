// com.microsoft.GroupQueryAttention as an `Append` and a `Call`.
#include <algorithm>

#include "core/fail.hpp"
#include "foveal/onnx_host.hpp"
#include "onnx/kv_cache.hpp"
#include "onnx/operands.hpp"

namespace foveal::onnx {
namespace {

using enum DType;

/// The values of `qk_output`.
enum Stage { kNone, kScores, kNormalized };

Operands operands_of(const GroupQueryAttention& node) {
  const auto split = [](std::string_view name, const Tensor& t, std::string_view attribute,
                        int64_t heads) {
    Argument(name, t, {}).expect_shape({kAny, kAny, kAny}, "[b, tokens, hidden]");
    return split_heads(name, t, attribute, heads);
  };
  const int64_t heads = node.num_heads;
  const int64_t kv_heads = node.kv_num_heads;
  if (kv_heads < 1 || heads < 1 || heads > kMaxCount || heads % kv_heads != 0) {
    bad_value("num_heads is {}, expected a positive multiple of kv_num_heads = {}", heads,
              kv_heads);
  }
  if (node.key.has_value() != node.value.has_value()) {
    bad_value("only one of key and value is given, expected both or neither");
  }
  Operands operands;
  if (node.key && node.value) {
    operands = {split("query", node.query, "num_heads", heads),
                split("key", *node.key, "kv_num_heads", kv_heads),
                split("value", *node.value, "kv_num_heads", kv_heads)};
  } else {
    const Tensor all =
        split("query", node.query, "num_heads + 2 * kv_num_heads", heads + 2 * kv_heads);
    operands = {slice(all, 2, 0, heads), slice(all, 2, heads, kv_heads),
                slice(all, 2, heads + kv_heads, kv_heads)};
  }
  operands.past_key = node.past_key;
  operands.past_value = node.past_value;
  operands.check();
  if (operands.new_keys() != 0 && operands.new_keys() != operands.queries()) {
    bad_value("key has {} tokens, expected {} like query, or none", operands.new_keys(),
              operands.queries());
  }
  return operands;
}

Outputs layouts_of(const GroupQueryAttention& node, const Operands& operands) {
  const int64_t total = node.total_sequence_length;
  if (total < 1 || total > kMaxCount) {
    bad_value("total_sequence_length is {}, expected 1 to {}", total, kMaxCount);
  }
  const int64_t capacity = operands.past_capacity();
  return operands.layouts(node.sliding_window_cache ? capacity : std::max(total, capacity), total);
}

class Translation {
 public:
  Translation(const GroupQueryAttention& node, const Context& context)
      : node_(node),
        context_(context),
        operands_(operands_of(node)),
        bench_({}, context),
        cache_step_(node, operands_) {
    read_lengths();
    if (node.do_rotary) read_rotary();
  }

  void run(const Outputs& outputs) {
    const Outputs layouts = layouts_of(node_, operands_);
    operands_.check(outputs, layouts);
    if (outputs.qk && node_.sliding_window_cache) {
      fail(ErrorKind::unsupported, "output_qk is not served with sliding_window_cache");
    }
    if (node_.q_norm_weight || node_.k_norm_weight) normalize();
    const KvCache keys(bench_, cache_step_, operands_.past_key,
                       bench_.output_or_scratch(outputs.present_key, layouts.present_key));
    const KvCache values(bench_, cache_step_, operands_.past_value,
                         bench_.output_or_scratch(outputs.present_value, layouts.present_value));
    std::vector<int> starts = starts_;
    std::vector<int> lengths = lengths_;
    for (int i = 0; i < operands_.batch(); ++i) {
      starts[i] -= cache_step_.first_attended(i);
      lengths[i] -= cache_step_.first_attended(i);
    }
    const Tensor& q = operands_.q;
    Call call{.q = rotary_
                       ? bench_.scratch(q.dtype, {q.shape[0], q.shape[1], q.shape[2], q.shape[3]})
                       : q,
              .k = keys.attended(node_.total_sequence_length),
              .v = values.attended(node_.total_sequence_length),
              .out = split_heads("output", outputs.output, "num_heads", node_.num_heads),
              .causal = node_.causal,
              .q_start = Tensor::contiguous(starts.data(), i32, {operands_.batch()}),
              .kv_lengths = Tensor::contiguous(lengths.data(), i32, {operands_.batch()})};
    add_score_options(call);
    // Planning refuses a bad call before the cache is written.
    workspace_bytes(call, context_);

    for (int i = 0; i < operands_.batch(); ++i) {
      keys.carry_over(i);
      values.carry_over(i);
      add_tokens(i, starts[i], call);
    }
    attention(call, context_);
    keys.finish();
    values.finish();
    if (outputs.qk) {
      write_scores(call, {.is_normalized = node_.qk_output == kNormalized, .hidden = 0},
                   *outputs.qk, context_);
    }
  }

 private:
  [[nodiscard]] std::vector<int> per_sequence(std::string_view name, Tensor t) const {
    // Models give [b] or [b, 1].
    if (t.rank == 2 && t.shape[1] == 1) t.rank = 1;
    const Argument given(name, t, {});
    given.expect_dtype({i32});
    if (t.rank != 0 || operands_.batch() != 1) given.expect_shape({operands_.batch()}, "[b]");
    std::vector<int> values(operands_.batch());
    for (int i = 0; i < operands_.batch(); ++i) values[i] = given.view<1>().integer(i);
    return values;
  }

  void read_lengths() {
    lengths_ = per_sequence("seqlens_k", node_.seqlens_k);
    const std::vector counts = node_.query_seqlens
                                   ? per_sequence("query_seqlens", *node_.query_seqlens)
                                   : std::vector<int>();
    for (int i = 0; i < operands_.batch(); ++i) {
      if (lengths_[i] < 0 ||
          lengths_[i] >= std::min<int64_t>(node_.total_sequence_length, kMaxCount)) {
        bad_value("seqlens_k[{}] is {}, expected 0 to total_sequence_length - 1 = {}", i,
                  lengths_[i], node_.total_sequence_length - 1);
      }
      const auto most = static_cast<int>(std::min<int64_t>(++lengths_[i], operands_.queries()));
      const int count = counts.empty() ? most : counts[i];
      if (count < 0 || count > most)
        bad_value("query_seqlens[{}] is {}, expected 0 to {}", i, count, most);
      starts_.push_back(lengths_[i] - count);
      // Without new keys, all of a sequence's tokens are in the past.
      cache_step_.add(operands_.new_keys() == 0 ? lengths_[i] : starts_[i], lengths_[i]);
    }
  }

  /// The queries that are no padding.
  [[nodiscard]] int tokens(int sequence) const { return lengths_[sequence] - starts_[sequence]; }

  [[nodiscard]] int64_t position(int sequence, int token) const {
    if (!node_.position_ids) return starts_[sequence] + token;
    const std::span<const int64_t> ids = *node_.position_ids;
    const bool is_first_prompt =
        !node_.query_seqlens && operands_.queries() == node_.total_sequence_length;
    const int64_t row = std::ssize(ids) / operands_.batch();
    // Longer rows are ambiguous: ONNX Runtime steps through them by `s`.
    const bool fits =
        operands_.batch() == 1 ? row >= operands_.queries() : row == operands_.queries();
    if (ids.empty() || (!is_first_prompt && !fits)) {
      bad_value("position_ids has {} entries, expected [b, s]", ids.size());
    }
    return is_first_prompt ? std::min<int64_t>(ids[0], kMaxCount) + token
                           : ids[sequence * row + token];
  }

  void normalize() {
    if (!node_.q_norm_weight || !node_.k_norm_weight) {
      bad_value("only one of q_norm_weight and k_norm_weight is given, expected both or neither");
    }
    operands_.q =
        bench_.normalized(operands_.q, "q_norm_weight", *node_.q_norm_weight, node_.q_norm_epsilon);
    operands_.k =
        bench_.normalized(operands_.k, "k_norm_weight", *node_.k_norm_weight, node_.k_norm_epsilon);
  }

  void read_rotary() {
    if (!node_.cos_cache || !node_.sin_cache) {
      bad_value("do_rotary is set, expected cos_cache and sin_cache with it");
    }
    const Argument cos("cos_cache", *node_.cos_cache, {});
    cos.expect_dtype({f32, f16, bf16}).expect_shape({kAny, kAny}, "[positions, rotary size / 2]");
    Argument("sin_cache", *node_.sin_cache, {})
        .expect_dtype({f32, f16, bf16})
        .expect_shape(node_.cos_cache->sizes(), "the shape of cos_cache");
    if (cos.size(1) > operands_.q.shape[3] / 2) {
      bad_value("cos_cache has {} columns, expected at most half the head size", cos.size(1));
    }
    for (int i = 0; i < operands_.batch(); ++i) {
      for (int token = 0; token < tokens(i); ++token) {
        if (const int64_t at = position(i, token); at < 0 || at >= cos.size(0)) {
          bad_value("a token has position {}, expected one of cos_cache's {}", at, cos.size(0));
        }
      }
    }
    rotary_ = {*node_.cos_cache, *node_.sin_cache, node_.rotary_interleaved};
  }

  void add_score_options(Call& call) {
    if (node_.scale != 0) call.scale = node_.scale;
    if (node_.softcap > 0) call.softcap = node_.softcap;
    if (node_.local_window_size >= 0) {
      if (node_.local_window_size < 1 || !node_.causal) {
        bad_value("local_window_size is {}, expected -1, or at least 1 if causal",
                  node_.local_window_size);
      }
      call.window = Window::of(node_.local_window_size);
    }
    if (node_.attention_bias) {
      Argument("attention_bias", *node_.attention_bias, {})
          .expect_broadcast(std::array{operands_.batch(), node_.num_heads, operands_.queries(),
                                       node_.total_sequence_length},
                            "[b, heads, s, total_sequence_length]");
      call.bias = cache_step_.attended_columns(*node_.attention_bias, call.k.shape[1]);
    }
    if (node_.head_sink) {
      Argument("head_sink", *node_.head_sink, {}).expect_shape({node_.num_heads}, "[heads]");
      call.sinks = node_.head_sink;
    } else if (node_.smooth_softmax) {
      static constexpr float kZero = 0;
      call.sinks = Tensor::contiguous(&kZero, f32, {node_.num_heads});
      call.sinks->strides[0] = 0;
    }
  }

  /// Writes a sequence's new keys and values from the row `start` on, and its queries if they turn.
  void add_tokens(int sequence, int start, const Call& call) const {
    const auto part = [&](const Tensor& t, int64_t first, int64_t count) {
      return slice(slice(t, 0, sequence, 1), 1, first, count);
    };
    const int zero = 0;
    const Tensor none = Tensor::contiguous(&zero, i32, {1});
    // A run of tokens has consecutive positions, and so a slice of the angles.
    for (int first = 0, count = 0; first < tokens(sequence); first += count) {
      count = rotary_ ? run_length(sequence, first) : tokens(sequence);
      std::optional<Rotary> angles = rotary_;
      if (angles) {
        angles->cos = slice(angles->cos, 0, position(sequence, first), count);
        angles->sin = slice(angles->sin, 0, position(sequence, first), count);
        // As in ONNX Runtime, a turned value that overflows is no error.
        append({.k_cache = {.data = part(call.q, first, count), .may_saturate = true},
                .k = part(operands_.q, first, count),
                .kv_lengths = none,
                .rotary = angles},
               context_);
      }
      if (operands_.new_keys() == 0) continue;
      append({.k_cache = {.data = part(call.k, start + first, count), .may_saturate = true},
              .v_cache = Cache{part(call.v, start + first, count)},
              .k = part(operands_.k, first, count),
              .v = part(operands_.v, first, count),
              .kv_lengths = none,
              .rotary = angles},
             context_);
    }
    if (rotary_)
      bench_.sum(part(call.q, tokens(sequence), operands_.queries() - tokens(sequence)), {});
  }

  [[nodiscard]] int run_length(int sequence, int first) const {
    int count = 1;
    while (first + count < tokens(sequence) &&
           position(sequence, first + count) == position(sequence, first) + count) {
      ++count;
    }
    return count;
  }

  const GroupQueryAttention& node_;
  const Context& context_;
  Operands operands_;
  Workbench bench_;
  CacheStep cache_step_;
  /// For each sequence: its keys after the step, and the position of its first query.
  std::vector<int> lengths_;
  std::vector<int> starts_;
  std::optional<Rotary> rotary_;
};

}  // namespace

Outputs output_layouts(const GroupQueryAttention& node) {
  return layouts_of(node, operands_of(node));
}

void run(const GroupQueryAttention& node, const Outputs& outputs, const Context& context) {
  if (outputs.qk && node.qk_output != kScores && node.qk_output != kNormalized) {
    bad_value("qk_output is {} and output_qk is asked for, expected 1 or 2", node.qk_output);
  }
  Translation(node, context).run(outputs);
}

}  // namespace foveal::onnx
