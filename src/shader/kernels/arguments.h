// What the host passes to the kernels. Both compile this file, so it has only plain numbers and
// addresses. The fields mean what those of core/problem.hpp and core/cache_problem.hpp do.
#pragma once

#ifdef __METAL_VERSION__
#define FOVEAL_CONSTANT static constant constexpr const
#define FOVEAL_DEVICE_BYTES device uchar*
#else
#include <stdint.h>
#define FOVEAL_CONSTANT static constexpr
#define FOVEAL_DEVICE_BYTES unsigned char*
#endif

namespace kernels {

using Address = FOVEAL_DEVICE_BYTES;

/// The numbers are those of `DType`.
enum class Format : int32_t { any = -1, f32, f16, bf16, fp8 = 6, q8_0, q4_0, nvfp4, fp8_bf16 };

/// The numbers are those of `FaultKind`.
enum class Fault : uint32_t {
  none,
  q_offsets,
  kv_offsets,
  queries_past_mask,
  keys_past_mask,
  kv_lengths,
  page_table,
  indices,
  extra_indices,
  listed_block,
  block_count,
  append_offsets,
  append_capacity,
  append_page,
  append_rotary,
  append_repeated_page,
  append_slot,
  append_repeated_slot,
  append_position,
  append_q_position,
  append_key_range,
  append_value_range,
  quantize_range,
  unusable_scale,
};
FOVEAL_CONSTANT int kFaultBits = 5;

/// Strides are in bytes. `data` is null if the array is absent.
struct Array {
  Address data;
  int64_t strides[4];
  Format format;
};

/// [outer, token, head, channel].
struct Rows {
  Array values;
  Array scales;
  Address global_scale;
  int32_t outer_count;
  int32_t token_count;
  int32_t channels_per_scale;
  int32_t scales_per_row;
  int32_t swizzled_columns;
};

enum class Option : uint32_t {
  q_offsets,
  kv_offsets,
  kv_lengths,
  page_table,
  q_start,
  q_starts,
  key_ranges,
  indices,
  extra,
  pooled_extra,
  mask,
  block_mask,
  bias,
  alibi,
  softcap,
  sinks,
  lse,
  q_bias,
  k_bias,
  v_bias,
  scaled_keys,  ///< Keys are staged as their codes, and their scales multiply the dot products.
  partials,     ///< The output goes to `Attention::partials`, and `finish` completes it.
};

/// All that attention branches on. Metal makes function constants of it.
struct Features {
  uint32_t options;  ///< A bit for each `Option`.
  int32_t d;
  int32_t dv;
  /// The format of rows that can be read eight channels at a time, else `any`.
  Format q_reading;
  Format k_reading;
  Format v_reading;
};

struct Segment {
  Rows k;
  Rows v;
  Array indices;
  int32_t index_count;
};

/// The partial results of split-KV: a `RowStats` and an unnormalized f32 output for each
/// [split, row], where rows count as out's do.
struct Partials {
  Address stats;
  Address outputs;
  int64_t rows;
  int32_t row_bytes;
};

struct MaskBlocks {
  Array blocks;
  Array bits;
  int32_t has_flags;  ///< Whether `blocks` is boolean.
  int32_t block_heads;
  int32_t block_queries;
  int32_t block_keys;
  int32_t partial_blocks;
};

struct Attention {
  /// Every kernel's grid may come in several dispatches.
  int32_t first_group;
  Features features;
  int32_t batch;
  int32_t heads;
  int32_t kv_heads;
  int32_t gqa_heads;  ///< The query heads that share a key head.
  int32_t max_queries;
  int32_t max_keys;
  int32_t extra_keys;
  float scale;
  float softcap;
  int64_t before;
  int64_t after;
  int64_t q_start;

  /// The grid is [key head, split, tile, slice of the output's channels].
  int32_t splits;
  int32_t tiles;
  int32_t slices;
  /// `gqa_heads`, or whole tiles where each query lists its own keys.
  int32_t rows_per_query;
  /// A long row takes several passes, each over these keys or entries of `indices`. Every pass but
  /// the last leaves its result to the next, as one more split of `partials`.
  int32_t pass_start;
  int32_t pass_end;
  int32_t writes_carry;

  Rows q;
  Segment segments[2];  ///< The call's own keys, and `extra`.
  Rows out;
  Array lse;
  Partials partials;
  Array q_offsets;
  Array kv_offsets;
  Array kv_lengths;
  Array page_table;
  Array q_starts;
  Array key_ranges;
  Array mask;
  Array bias;
  Array alibi;
  Array sinks;
  Array q_bias;
  Array k_bias;
  Array v_bias;
  Address fault_word;
  MaskBlocks block_mask;
};

/// As many as fit in the 4 KB of a dispatch's arguments.
FOVEAL_CONSTANT int kMostMergeParts = 32;

struct Merge {
  int32_t first_group;
  int32_t heads;
  int32_t dv;
  int32_t count;
  /// More parts take several rounds, which hand their result on in `carry`.
  int32_t reads_carry;
  int32_t writes_carry;
  Partials carry;
  Rows out;
  Array lse;
  Array outs[kMostMergeParts];
  Array lses[kMostMergeParts];
};

struct Transfer {
  Rows from;
  Rows to;
  int32_t channels;
  int32_t fits_scales;
  int32_t checks_range;
  float least;
  float most;
};

struct Rotation {
  Array cos;
  Array sin;
  int32_t pairs;
  int32_t positions;
  int32_t interleaved;
};

struct Convert {
  int32_t first_group;
  int32_t heads;
  Transfer rows;
  Rotation rotation;
  Rows measured;
  int32_t scale_counts[4];
  Address fault_word;
};

struct Append {
  int32_t first_group;
  int32_t batch;
  int32_t heads;
  int32_t q_heads;
  int32_t capacity;
  int32_t listed_tokens;
  /// The grid has the rows of the keys and values, and then those of the queries.
  int32_t cache_groups;
  int32_t groups;
  /// The threadgroups after those are an `OverlapGrid`.
  int32_t search_chunk;
  int32_t search_slices;
  Transfer operands[3];  ///< Keys, values and queries.
  Array kv_lengths;
  Array q_offsets;
  Array page_table;
  Array slots;
  Array positions;
  Array q_positions;
  Array new_lengths;
  Rotation rotation;
  Address fault_word;
};

struct Sum {
  int32_t first_group;
  int32_t shape[4];
  float padding_term;
  Array out;
  Array a;
  Array b;
  Array keeps;
  Array lengths;
};

}  // namespace kernels
