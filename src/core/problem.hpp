// A validated call in the form that routes read: plain data, copied into kernels as it is.
#pragma once

#include "core/numbers.hpp"

namespace foveal {

inline constexpr int kMaxHeadSize = 1024;
/// The limit on every count of tokens, heads, pages and sequences: tile arithmetic stays in 32
/// bits.
inline constexpr int kMaxCount = 1 << 30;
/// The window side that hides nothing. Positions stay within half of it, so sums cannot overflow.
inline constexpr int64_t kUnbounded = int64_t{1} << 62;

/// An optional array. Strides are in bytes, and zero on broadcast axes.
template <int Rank>
struct View {
  std::byte* data = nullptr;
  int64_t strides[Rank] = {};
  DType dtype = DType::f32;
  bool present = false;

  FOVEAL_SHARED explicit operator bool() const { return present; }

  template <class... Index>
  [[nodiscard]] FOVEAL_SHARED std::byte* at(Index... index) const {
    static_assert(sizeof...(Index) == Rank);
    int64_t offset = 0;
    int axis = 0;
    ((offset += index * strides[axis++]), ...);
    return data + offset;
  }
  template <class... Index>
  [[nodiscard]] FOVEAL_SHARED int32_t integer(Index... index) const {
    return load<int32_t>(at(index...));
  }
  template <class... Index>
  [[nodiscard]] FOVEAL_SHARED bool flag(Index... index) const {
    return load<uint8_t>(at(index...)) != 0;
  }
  template <class... Index>
  [[nodiscard]] FOVEAL_SHARED float number(Index... index) const {
    return load_number(at(index...), dtype);
  }
};

/// Where a token is stored: (sequence, token) when dense, (0, token) when packed and
/// (page, token in the page) when paged.
struct Slot {
  int outer = 0;
  int token = 0;
};

/// Queries, keys, values or outputs, as [outer, token, head, channel]. Strides are in bytes.
struct Rows {
  std::byte* data = nullptr;
  int64_t outer_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t channel_stride = 0;
  int outer_count = 0;
  int token_count = 0;
  DType dtype = DType::f32;
  /// [outer, token, head, channel / channels_per_scale].
  int channels_per_scale = 1;
  View<4> scales;
  /// For nvfp4: an f32 that divides the values, or null.
  std::byte* global_scale = nullptr;
  /// For the formats with scale bytes: how many a row has.
  int scales_per_row = 0;
  /// Nonzero if they are swizzled: how many a token has.
  int swizzled_columns = 0;

  [[nodiscard]] FOVEAL_SHARED std::byte* row(Slot slot, int head) const {
    return data + slot.outer * outer_stride + slot.token * token_stride + head * head_stride;
  }
  [[nodiscard]] FOVEAL_SHARED bool has_adjacent_channels() const {
    return channel_stride == stride_bytes(dtype);
  }
  /// Swizzled scales lie in tiles of 128 rows by 4 columns.
  [[nodiscard]] FOVEAL_SHARED std::byte* swizzled_scale(int64_t row, int column) const {
    const int64_t tile = (row >> 7) * ceil_div(swizzled_columns, 4) + (column >> 2);
    return scales.data + tile * 512 + (row & 31) * 16 + (row >> 5 & 3) * 4 + (column & 3);
  }
  [[nodiscard]] FOVEAL_SHARED std::byte* scale_at(Slot slot, int head, int block) const {
    if (swizzled_columns == 0) return scales.at(slot.outer, slot.token, head, block);
    return swizzled_scale(int64_t{slot.outer} * token_count + slot.token,
                          head * scales_per_row + block);
  }
  [[nodiscard]] FOVEAL_SHARED float divisor() const {
    return global_scale == nullptr ? 1 : load<float>(global_scale);
  }
  /// In the formats with scale bytes, an element is its `code` times its block's `factor`.
  [[nodiscard]] FOVEAL_SHARED float factor(Slot slot, int head, int block) const {
    if (block >= scales_per_row) return 1;
    const auto bits = load<uint8_t>(scale_at(slot, head, block));
    return dtype == DType::nvfp4 ? from_fp8(bits) / divisor() : from_e8m0(bits);
  }
  [[nodiscard]] FOVEAL_SHARED float code(const std::byte* row, int channel) const {
    if (dtype == DType::nvfp4) return from_fp4(load<uint8_t>(row + channel / 2) >> channel % 2 * 4);
    const int wide = channel - scales_per_row * kMixedChannels;
    return wide < 0 ? from_fp8(load<uint8_t>(row + channel))
                    : from_bf16(load<uint16_t>(row + channel + wide));
  }
  /// One element, dequantized.
  [[nodiscard]] FOVEAL_SHARED float number(Slot slot, int head, int channel) const {
    if (is_blocked(dtype)) return load_blocked(row(slot, head), dtype, channel);
    if (has_scale_bytes(dtype)) {
      return code(row(slot, head), channel) * factor(slot, head, channel / channels_per_scale);
    }
    const float x = load_number(row(slot, head) + channel * channel_stride, dtype);
    if (!scales) return x;
    return x * scales.number(slot.outer, slot.token, head, channel / channels_per_scale);
  }
};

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
  /// For a back end's own use, where one pass hands that dot product to the next: f32
  /// [outer, token, head], like q. Validation leaves it absent.
  View<3> key_dots;

  FOVEAL_SHARED explicit operator bool() const { return q || k || v; }
};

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

  Extra extra;
  OutRotation out_rotation;
  ProjectionBias qkv_bias;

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
    return softcap != 0 || alibi || bias || mask;
  }
};

/// A validated `merge`: `out` and `lse` as [outer, token, head].
struct MergePart {
  Rows out;
  View<3> lse;
};

}  // namespace foveal
