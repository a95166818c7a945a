// com.microsoft.MultiHeadAttention as a `Call`.
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>

#include "core/fail.hpp"
#include "onnx/operands.hpp"

namespace foveal::onnx {
namespace {

using enum DType;

/// From here down a padded key has no weight beside any other.
constexpr float kVanishingScore = -10000;

class Translation {
 public:
  explicit Translation(const MultiHeadAttention& node) : node_(node), device_(node.query.device) {
    read_operands();
    operands_.check();
    if (node.bias) read_bias(*node.bias);
    read_past_length();
    if (node.key_padding_mask) read_mask(*node.key_padding_mask);
    if (node.attention_bias) {
      input("attention_bias", *node.attention_bias)
          .expect_dtype({f32, node.query.dtype})
          .expect_broadcast(
              std::array{operands_.batch(), node.num_heads, operands_.queries(), keys_},
              "[b, heads, s, total keys]");
    }
  }

  [[nodiscard]] Outputs layouts() const {
    return operands_.layouts(std::max(keys_, operands_.past_capacity()), keys_);
  }

  void run(const Outputs& outputs, const Context& context) {
    const Outputs all = layouts();
    operands_.check(outputs, all);
    Workbench bench(device_, context);
    Call call{.q = operands_.q,
              .k = operands_.k,
              .v = operands_.v,
              .out = split_heads("output", outputs.output, "num_heads", node_.num_heads),
              .scale = node_.scale == 0 ? std::nullopt : std::optional(node_.scale),
              .causal = node_.unidirectional,
              .q_start = past_length_,
              .bias = node_.attention_bias,
              .qkv_bias = bias_,
              .backend = node_.backend,
              .route = node_.route};
    std::optional<Tensor> present_key = outputs.present_key;
    std::optional<Tensor> present_value = outputs.present_value;
    if (operands_.past_key) {
      // The past has its bias already, so the new tokens get theirs as they join it.
      present_key = bench.output_or_scratch(present_key, all.present_key);
      present_value = bench.output_or_scratch(present_value, all.present_value);
      call.k = slice(swap_heads(*present_key), 1, 0, keys_);
      call.v = slice(swap_heads(*present_value), 1, 0, keys_);
      call.qkv_bias = {.q = bias_.q};
    }
    if (call.causal && node_.last_query_sees_all_keys) unmask_last_query(call);
    if (mask_) add_mask(*mask_, outputs.qk.has_value(), bench, call);
    if (has_beams()) follow_beams(*node_.cache_indirection, call);

    // Planning refuses a bad call before the present is written.
    if (present_key || present_value) workspace_bytes(call, context);
    if (present_key)
      bench.extend(*present_key, operands_.past_key, past_length_, operands_.k, bias_.k);
    if (present_value) {
      bench.extend(*present_value, operands_.past_value, past_length_, operands_.v, bias_.v);
    }
    attention(call, context);
    if (outputs.qk) {
      write_scores(call, {.hidden = std::numeric_limits<float>::lowest()}, *outputs.qk, context);
    }
  }

 private:
  [[nodiscard]] Argument input(std::string_view name, const Tensor& t) const {
    return {name, t, device_, "query"};
  }

  [[nodiscard]] Tensor joined(std::string_view name, const Tensor& t) const {
    input(name, t).expect_shape({kAny, kAny, kAny}, "[b, tokens, hidden]");
    return split_heads(name, t, "num_heads", node_.num_heads);
  }

  /// One of the `parts` that each head of a packed input holds.
  [[nodiscard]] Tensor packed(std::string_view name, const Tensor& t, int part, int parts) const {
    if (t.rank != 4 || t.shape[2] != node_.num_heads || input(name, t).size(3) % parts != 0) {
      bad_value(
          "{} has shape {} and no {} is given, expected it packed as [b, tokens, {}, {}, head "
          "size]",
          name, t.sizes(), parts == 3 ? "key" : "value", node_.num_heads, parts);
    }
    return slice(t, 3, t.shape[3] / parts * part, t.shape[3] / parts);
  }

  [[nodiscard]] Tensor head_major(std::string_view name, const Tensor& t) const {
    input(name, t).expect_shape({kAny, node_.num_heads, kAny, kAny}, "[b, heads, l, head size]");
    return swap_heads(t);
  }

  [[nodiscard]] bool has_projected_keys() const { return node_.value && node_.value->rank == 4; }

  /// Exporters give cross-attention the table too, which has no past to look up.
  [[nodiscard]] bool has_beams() const { return node_.cache_indirection && node_.past_key; }

  void read_operands() {
    const auto& [query, key, value] = std::tie(node_.query, node_.key, node_.value);
    if (!key && value) bad_value("value is given without key, expected both");
    if (!key) {
      operands_ = {packed("query", query, 0, 3), packed("query", query, 1, 3),
                   packed("query", query, 2, 3)};
    } else if (!value) {
      operands_ = {joined("query", query), packed("key", *key, 0, 2), packed("key", *key, 1, 2)};
    } else if (has_projected_keys()) {
      operands_ = {joined("query", query), head_major("key", *key), head_major("value", *value)};
    } else {
      operands_ = {joined("query", query), joined("key", *key), joined("value", *value)};
    }
    operands_.past_key = node_.past_key;
    operands_.past_value = node_.past_value;
  }

  void read_bias(const Tensor& bias) {
    const int64_t hidden = node_.num_heads * operands_.q.shape[3];
    const int64_t v_hidden = node_.num_heads * operands_.v.shape[3];
    input("bias", bias)
        .expect_dtype({f32, node_.query.dtype})
        .expect_shape({2 * hidden + v_hidden}, "[hidden + hidden + value's hidden]");
    const auto part = [&](int64_t first, int64_t size) {
      return split_heads("bias", slice(bias, 0, first, size), "num_heads", node_.num_heads);
    };
    bias_.q = part(0, hidden);
    // Head-major keys and values are an earlier step's present, bias included.
    if (has_projected_keys()) return;
    bias_.k = part(hidden, hidden);
    bias_.v = part(2 * hidden, v_hidden);
  }

  void read_past_length() {
    past_length_ = operands_.past_capacity();
    if (operands_.past_key && node_.past_sequence_length) {
      const int64_t room = past_length_ - operands_.new_keys();
      past_length_ = *node_.past_sequence_length;
      if (past_length_ < 0 || past_length_ > room) {
        bad_value("past_sequence_length is {}, expected 0 to {}, to leave room for the new tokens",
                  past_length_, room);
      }
    }
    keys_ = past_length_ + operands_.new_keys();
  }

  /// Leaves lengths as [b], and the others as [b, 1, 1 or s, keys].
  void read_mask(Tensor mask) {
    const int64_t batch = operands_.batch();
    input("key_padding_mask", mask).expect_dtype({i32});
    const auto has_shape = [&](std::initializer_list<int64_t> shape) {
      return std::ranges::equal(mask.sizes(), shape);
    };
    if (has_shape({batch}) || has_shape({3 * batch + 2})) {
      mask_ = slice(mask, 0, 0, batch);
      return;
    }
    if (!has_shape({batch, keys_}) && !has_shape({batch, operands_.queries(), keys_})) {
      bad_value(
          "key_padding_mask has shape {0}, expected [{1}], [{2}], [{1}, {4}] or [{1}, {3}, {4}]",
          mask.sizes(), batch, 3 * batch + 2, operands_.queries(), keys_);
    }
    mask.strides = {mask.strides[0], 0, mask.strides[1], mask.strides[mask.rank - 1]};
    mask.shape = {batch, 1, mask.rank == 3 ? operands_.queries() : 1, keys_};
    mask.rank = 4;
    mask_ = mask;
  }

  void unmask_last_query(Call& call) {
    const int64_t queries = operands_.queries();
    if (operands_.new_keys() <= queries) return;
    call.causal = false;
    if (queries <= 1) return;
    for (int64_t i = 1; i <= queries; ++i) {
      ranges_.insert(ranges_.end(), {0, static_cast<int>(i < queries ? past_length_ + i : keys_)});
    }
    call.key_ranges = Tensor::contiguous(ranges_.data(), i32, {operands_.batch(), queries, 2});
    call.key_ranges->strides[0] = 0;
  }

  /// Whether a mask on the host pads on the right alone, and leaves each sequence a key.
  bool find_lengths(const Tensor& mask) {
    if (device_.kind != DeviceKind::cpu || (mask.rank == 4 && mask.shape[2] != 1)) return false;
    const View<4> entries = input("key_padding_mask", mask).view<4>();
    for (int i = 0; i < operands_.batch(); ++i) {
      int64_t length = mask.rank == 1 ? std::min<int64_t>(entries.integer(0, 0, 0, i), keys_) : 0;
      for (int key = 0; mask.rank == 4 && key < keys_; ++key) {
        if (entries.integer(i, 0, 0, key) > 0 && key != length++) return false;
      }
      if (length < 1) return false;
      lengths_.push_back(static_cast<int>(length));
    }
    return true;
  }

  /// The operator adds `mask_filter_value` to padded scores. Where that only hides them, they are
  /// not computed.
  void add_mask(const Tensor& mask, bool shows_scores, Workbench& bench, Call& call) {
    if (!call.bias && !shows_scores && !has_beams() && node_.mask_filter_value <= kVanishingScore &&
        find_lengths(mask)) {
      call.kv_lengths = Tensor::contiguous(lengths_.data(), i32, {operands_.batch()});
      return;
    }
    const auto bias_size = [&](int axis) -> int64_t {
      return call.bias ? input("attention_bias", *call.bias).size(axis) : 1;
    };
    const int64_t queries = mask.rank == 4 && mask.shape[2] != 1 ? mask.shape[2] : bias_size(-2);
    const Tensor terms = bench.scratch(f32, {operands_.batch(), bias_size(-3), queries, keys_});
    bench.pad(terms, call.bias, mask, node_.mask_filter_value);
    call.bias = terms;
  }

  /// Each past token lies in the beam that the table names, so it is a page of its own.
  void follow_beams(const Tensor& table, Call& call) {
    if (device_.kind != DeviceKind::cpu) {
      fail(ErrorKind::unsupported, "cache_indirection is on {}, expected host arrays",
           name(device_));
    }
    if (!node_.past_sequence_length) {
      bad_value("cache_indirection is given with a past, expected past_sequence_length too");
    }
    const Argument beams = input("cache_indirection", table);
    beams.expect_dtype({i32}).expect_shape({kAny, kAny, operands_.past_capacity()},
                                           "[b / beams, beams, capacity]");
    const int width = beams.size(1);
    if (int64_t{beams.size(0)} * width != operands_.batch()) {
      bad_value("cache_indirection has shape {}, expected {} beams in all", table.sizes(),
                operands_.batch());
    }
    const int64_t tokens_apart = operands_.past_capacity() * node_.num_heads;
    for (Tensor* cache : {&call.k, &call.v}) {
      if (cache->strides[0] != tokens_apart * cache->strides[1]) {
        bad_value("cache_indirection is given with a strided present, expected a row-major one");
      }
      cache->shape[0] = operands_.batch() == 0 ? 0 : (operands_.batch() - 1) * tokens_apart + keys_;
      cache->strides[0] = cache->strides[1];
      cache->shape[1] = 1;
    }
    const View<3> sources = beams.view<3>();
    for (int i = 0; i < operands_.batch(); ++i) {
      for (int key = 0; key < keys_; ++key) {
        const int beam =
            key < past_length_ ? sources.integer(i / width, i % width, key) : i % width;
        if (beam < 0 || beam >= width) {
          bad_value("cache_indirection names beam {}, expected 0 to {}", beam, width - 1);
        }
        pages_.push_back(static_cast<int>((i / width * width + beam) * tokens_apart + key));
      }
    }
    lengths_.assign(operands_.batch(), static_cast<int>(keys_));
    call.kv_lengths = Tensor::contiguous(lengths_.data(), i32, {operands_.batch()});
    call.page_table = Tensor::contiguous(pages_.data(), i32, {operands_.batch(), keys_});
  }

  const MultiHeadAttention& node_;
  Device device_;
  Operands operands_;
  QkvBias bias_;
  std::optional<Tensor> mask_;
  int64_t past_length_ = 0;
  /// Past and new.
  int64_t keys_ = 0;
  std::vector<int> lengths_;
  std::vector<int> pages_;
  std::vector<int> ranges_;
};

}  // namespace

Outputs output_layouts(const MultiHeadAttention& node) { return Translation(node).layouts(); }

void run(const MultiHeadAttention& node, const Outputs& outputs, const Context& context) {
  Translation(node).run(outputs, context);
}

}  // namespace foveal::onnx
