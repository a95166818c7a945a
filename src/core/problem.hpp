// A validated call in the form that routes read: plain data, copied into kernels as it is.
#pragma once

#include <bit>

#include "core/dropout.hpp"
#include "core/mask_blocks.hpp"
#include "core/rows.hpp"

namespace foveal {

inline constexpr int kMaxHeadSize = 1024;
/// The limit on every count of tokens, heads, pages and sequences: tile arithmetic stays in 32
/// bits.
inline constexpr int kMaxCount = 1 << 30;
/// The window side that hides nothing. Positions stay within half of it, so sums cannot overflow.
inline constexpr int64_t kUnbounded = int64_t{1} << 62;

/// A second segment of keys, which `indices` alone makes visible.
struct Extra {
  Rows k;
  Rows v;
  View<3> indices;  ///< [outer, token, index_count], like q.
  int index_count = 0;
  /// The keys that an index can name.
  int keys = 0;
  /// Whether they are all the array's, and not one sequence's.
  bool is_pooled = false;

  FOVEAL_SHARED explicit operator bool() const { return indices.present; }
};

/// A rotary embedding to undo on the last `2 * pairs` channels of a row.
struct OutRotation {
  View<3> cos;  ///< [outer, token, pair], like q.
  View<3> sin;
  int pairs = 0;
};

/// What counts as added to every token of q, k and v: [head, channel], each present or not.
/// K and V need never be changed. The key's part adds `dot(q, k)` to all dot products of a row,
/// and the value's part joins the result with the keys' share of the weight.
struct ProjectionBias {
  View<2> q;
  View<2> k;
  View<2> v;
  /// The key's part as those dot products, for kernels that take it so under a softcap: f32
  /// [outer, token, head], like q. Only a wrapper's inner problem has it.
  View<3> key_dots;

  FOVEAL_SHARED explicit operator bool() const { return q || k || v; }
};

/// What a route computes. Every operation is over the rows, keys and scores that a `Problem`
/// describes. One with further operands derives its problem from it, and its routes cast back.
enum class Operation : uint8_t { attention, backward };

struct Problem {
  Device device;
  int batch = 0;
  int heads = 0;
  int kv_heads = 0;
  int d = 0;
  int dv = 0;
  /// No sequence has more queries or keys. They are the lengths unless an index array says less.
  int max_queries = 0;
  int max_keys = 0;
  /// The longest sequence to plan for, from `max_q`. It may steer the speed and never the result:
  /// a packed sequence can have up to `max_queries` all the same.
  int expected_queries = 0;

  Rows q;
  Rows k;
  Rows v;
  Rows out;
  View<3> lse;  ///< [outer, token, head], like q.

  // How the batch is laid out. Read these through core/sequence.hpp, which clamps them.
  View<1> q_offsets;
  View<1> kv_offsets;
  View<1> kv_lengths;
  View<2> page_table;  ///< A page holds `k.token_count` keys.

  // Which keys a query sees. Causality is a window with `after == 0`.
  int64_t before = kUnbounded;
  int64_t after = kUnbounded;
  bool has_q_start = false;
  int64_t q_start = 0;
  View<1> q_starts;
  View<3> key_ranges;  ///< [outer, token, 2], like q.
  View<4> mask;        ///< [sequence, head, query, key].
  View<3> indices;     ///< [outer, token, index_count], like q.
  int index_count = 0;

  // How a dot product becomes a score.
  float scale = 1;
  float softcap = 0;  ///< Zero is none.
  View<1> alibi;
  View<4> bias;  ///< [sequence, head, query, key].
  View<1> sinks;

  bool batch_invariant = false;
  Operation operation = Operation::attention;

  Extra extra;
  OutRotation out_rotation;
  ProjectionBias qkv_bias;
  /// In place of `mask`.
  MaskBlocks block_mask;
  Dropout dropout;
  /// [sequence, query, query]: which keys at the queries' own positions a query sees.
  View<3> tree_mask;

  /// The query heads that share one key head.
  [[nodiscard]] FOVEAL_SHARED int group() const { return heads / kv_heads; }
  /// Query tokens in the whole batch, padding included.
  [[nodiscard]] FOVEAL_SHARED int64_t query_tokens() const {
    return int64_t{q.outer_count} * q.token_count;
  }
  /// Whether sequence lengths or positions are in index arrays, which a GPU's host cannot read.
  [[nodiscard]] FOVEAL_SHARED bool is_ragged() const {
    return q_offsets || kv_offsets || kv_lengths || q_starts;
  }
  /// Whether each query has keys of its own.
  [[nodiscard]] FOVEAL_SHARED bool lists_keys() const { return indices || extra; }
  /// Whether the output is rotated or quantized.
  [[nodiscard]] FOVEAL_SHARED bool transforms_output() const {
    return out_rotation.pairs > 0 || is_quantized(out.dtype);
  }
  /// Whether the keys' bias changes a result. The softmax alone cancels a constant of the row.
  [[nodiscard]] FOVEAL_SHARED bool feels_key_bias() const {
    return qkv_bias.k && (softcap != 0 || sinks || lse);
  }
  /// Whether a score is anything but `scale * dot` inside a key range.
  [[nodiscard]] FOVEAL_SHARED bool has_general_scores() const {
    return softcap != 0 || alibi || bias || mask || block_mask || tree_mask;
  }
};

/// What a problem may use, and a route has to declare before it gets such a problem.
// clang-format off
enum class Feature {
  q_offsets, kv_offsets, kv_lengths, page_table,
  window, q_start, key_ranges, mask, block_mask, indices, extra,
  bias, softcap, alibi, sinks, qkv_bias, capped_key_bias,
  fp8_queries, fp8_cache, q8_0, q4_0, nvfp4, fp8_bf16,
  out_rotary, out_format, batch_invariant, dropout, tree_mask, fp8_ds_mla,
};
// clang-format on

struct FeatureUse {
  Feature feature;
  /// As refusals, the manual and tuning entries call it: the option's name, if it has one.
  std::string_view name;
  /// Zero if it is not used. Calls with other amounts do not share a tuned winner.
  int64_t amount;
  /// False if it costs no time, or if the shapes and dtypes in the tuning key already tell of it.
  bool is_keyed = true;
};

/// Lengths share a tuned winner up to the next power of two.
inline int64_t bucket(int64_t length) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(length < 1 ? 1 : length)));
}

/// Calls `visit(FeatureUse)` on every feature. Stored tuning keys have this order.
template <class Visit>
void for_each_feature(const Problem& p, Visit visit) {
  const auto keyed = [&](Feature feature, std::string_view name, int64_t amount) {
    visit(FeatureUse{feature, name, amount});
  };
  const auto unkeyed = [&](Feature feature, std::string_view name, bool is_used) {
    visit(FeatureUse{feature, name, is_used, false});
  };
  const auto bit = [](DType dtype) { return 1U << static_cast<int>(dtype); };
  const unsigned caches =
      bit(p.k.dtype) | bit(p.v.dtype) | bit(p.extra.k.dtype) | bit(p.extra.v.dtype);

  unkeyed(Feature::q_offsets, "q_offsets", p.q_offsets.present);
  unkeyed(Feature::kv_offsets, "kv_offsets", p.kv_offsets.present);
  unkeyed(Feature::kv_lengths, "kv_lengths", p.kv_lengths.present);
  unkeyed(Feature::page_table, "page_table", p.page_table.present);
  unkeyed(Feature::window, "window", p.before != kUnbounded || p.after != kUnbounded);
  unkeyed(Feature::q_start, "q_start", p.has_q_start || p.q_starts);
  keyed(Feature::key_ranges, "key_ranges", p.key_ranges.present);
  keyed(Feature::mask, "mask", p.mask.axes());
  keyed(Feature::block_mask, "block_mask", p.block_mask.blocks.axes());
  keyed(Feature::bias, "bias", p.bias.axes());
  keyed(Feature::softcap, "softcap", p.softcap != 0);
  keyed(Feature::alibi, "alibi", p.alibi.present);
  unkeyed(Feature::sinks, "sinks", p.sinks.present);
  keyed(Feature::indices, "indices", p.indices ? bucket(p.index_count) : 0);
  keyed(Feature::extra, "extra", p.extra ? bucket(p.extra.index_count) : 0);
  keyed(Feature::out_rotary, "out_rotary", p.out_rotation.pairs);
  unkeyed(Feature::out_format, "out_format", is_quantized(p.out.dtype));
  keyed(Feature::qkv_bias, "qkv_bias", static_cast<bool>(p.qkv_bias));
  unkeyed(Feature::capped_key_bias, "a key bias under softcap",
          p.softcap != 0 && (p.qkv_bias.k || p.qkv_bias.key_dots));
  unkeyed(Feature::fp8_queries, "fp8 queries", p.q.dtype == DType::fp8);
  unkeyed(Feature::fp8_cache, "fp8 caches", caches & bit(DType::fp8));
  unkeyed(Feature::q8_0, "q8_0", caches & bit(DType::q8_0));
  unkeyed(Feature::q4_0, "q4_0", caches & bit(DType::q4_0));
  unkeyed(Feature::nvfp4, "nvfp4", caches & bit(DType::nvfp4));
  unkeyed(Feature::fp8_bf16, "fp8_bf16", caches & bit(DType::fp8_bf16));
  unkeyed(Feature::batch_invariant, "batch_invariant", p.batch_invariant);
  keyed(Feature::dropout, "dropout", static_cast<bool>(p.dropout));
  keyed(Feature::tree_mask, "tree_mask", p.tree_mask.present);
  unkeyed(Feature::fp8_ds_mla, "fp8_ds_mla", caches & bit(DType::fp8_ds_mla));
}

/// A validated `merge`: `out` and `lse` as [outer, token, head].
struct MergePart {
  Rows out;
  View<3> lse;
};

}  // namespace foveal
