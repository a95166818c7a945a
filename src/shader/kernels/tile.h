// Which rows a threadgroup has, and which keys they see. As in core/sequence.hpp, every index array
// is clamped here, so that no value in one can lead a kernel outside the arrays.
#pragma once

#include "shader/kernels/rows.h"

namespace kernels {

FOVEAL_INLINE bool has(Features f, Option option) { return (f.options >> uint(option) & 1) != 0; }
FOVEAL_INLINE bool lists_keys(Features f) {
  return has(f, Option::indices) || has(f, Option::extra);
}

/// The keys `lo <= j < hi`.
struct KeyRange {
  int lo;
  int hi;
};

FOVEAL_INLINE bool contains(KeyRange range, int key) { return range.lo <= key && key < range.hi; }

/// The padding of a packed batch counts as one more sequence, which has no keys.
struct Sequence {
  int index;
  int first_query;
  int queries;
  int first_key;
  int keys;
  int64_t q_start;
};

FOVEAL_INLINE int first_query_of(const constant Attention& a, int sequence) {
  return clamp(integer(a.q_offsets, sequence), 0, a.q.token_count);
}

FOVEAL_INLINE Sequence sequence_of(const constant Attention& a, Features f, int index) {
  Sequence s = {index, 0, a.max_queries, 0, a.max_keys, a.q_start};
  if (has(f, Option::q_offsets)) {
    s.first_query = first_query_of(a, index);
    if (index == a.batch) return {index, s.first_query, a.q.token_count - s.first_query, 0, 0, 0};
    s.queries = clamp(first_query_of(a, index + 1) - s.first_query, 0, s.queries);
  }
  if (has(f, Option::kv_offsets)) {
    const int tokens = a.segments[0].k.token_count;
    s.first_key = clamp(integer(a.kv_offsets, index), 0, tokens);
    s.keys =
        min(clamp(integer(a.kv_offsets, index + 1), s.first_key, tokens) - s.first_key, s.keys);
  }
  if (has(f, Option::kv_lengths)) s.keys = clamp(integer(a.kv_lengths, index), 0, s.keys);
  if (!has(f, Option::q_start)) s.q_start = s.keys - s.queries;
  if (has(f, Option::q_starts)) s.q_start = integer(a.q_starts, index);
  return s;
}

FOVEAL_INLINE Slot query_slot(Features f, Sequence s, int query) {
  return {has(f, Option::q_offsets) ? 0 : s.index, s.first_query + query};
}

FOVEAL_INLINE Slot key_slot(const constant Attention& a, Features f, Sequence s, int key) {
  if (!has(f, Option::page_table)) {
    return {has(f, Option::kv_offsets) ? 0 : s.index, s.first_key + key};
  }
  const constant Rows& pool = a.segments[0].k;
  const int page = integer(a.page_table, s.index, key / pool.token_count);
  return {clamp(page, 0, pool.outer_count - 1), key % pool.token_count};
}

/// What the length, causality and the window leave a query.
FOVEAL_INLINE KeyRange window_of(const constant Attention& a, Sequence s, int query) {
  const int64_t position = s.q_start + query;
  return {int(clamp<int64_t>(position - a.before, 0, s.keys)),
          int(clamp<int64_t>(position + a.after + 1, 0, s.keys))};
}

FOVEAL_INLINE KeyRange visible_keys(const constant Attention& a, Features f, Sequence s,
                                    int query) {
  const KeyRange window = window_of(a, s, query);
  if (!has(f, Option::key_ranges) || s.keys == 0) return window;
  const Slot slot = query_slot(f, s, query);
  const int lo = clamp(load<int>(at(a.key_ranges, slot, 0)), window.lo, window.hi);
  return {lo, clamp(load<int>(at(a.key_ranges, slot, 1)), lo, window.hi)};
}

/// Rows of one sequence and key head. The query heads of its GQA group are adjacent rows, so each
/// key is read once.
struct Tile {
  Sequence s;
  int kv_head;
  int first_row;
  int rows;  ///< None, or fewer, if the tile lies past the end of its sequence.
  int split;
  int slice;
};

/// Each packed sequence may end in a partial tile, and is given room for one.
FOVEAL_INLINE int first_tile_of(const constant Attention& a, int sequence, int tile_rows) {
  return first_query_of(a, sequence) * a.rows_per_query / tile_rows + sequence;
}

FOVEAL_INLINE Tile tile_of(const constant Attention& a, Features f, int group, int tile_rows) {
  const int head_and_split = group / a.slices / a.tiles;
  // The last tiles of a causal prompt have the most keys, so they start first.
  int tile = a.tiles - 1 - group / a.slices % a.tiles;
  int sequence = 0;
  if (has(f, Option::q_offsets)) {
    for (int end = a.batch + 1; end - sequence > 1;) {
      const int middle = sequence + (end - sequence) / 2;
      if (first_tile_of(a, middle, tile_rows) <= tile) {
        sequence = middle;
      } else {
        end = middle;
      }
    }
    tile -= first_tile_of(a, sequence, tile_rows);
  } else {
    sequence = tile / (a.tiles / a.batch);
    tile %= a.tiles / a.batch;
  }
  const Sequence s = sequence_of(a, f, sequence);
  const bool exists = tile >= 0 && tile < ceil_div(s.queries * a.rows_per_query, tile_rows);
  const int first_row = exists ? tile * tile_rows : 0;
  const int left = lists_keys(f) ? a.gqa_heads - first_row % a.rows_per_query
                                 : s.queries * a.gqa_heads - first_row;
  const int rows = exists ? min(left, tile_rows) : 0;
  return {s,    head_and_split / a.splits, first_row,
          rows, head_and_split % a.splits, group % a.slices};
}

struct Row {
  int query;
  int head;
  Slot slot;
};

/// An index past the tile's last row gives that row, so that idle lanes read within the arrays.
FOVEAL_INLINE Row row_of(const constant Attention& a, Features f, Tile tile, int index) {
  const int row = tile.first_row + min(index, tile.rows - 1);
  const int query = row / a.rows_per_query;
  return {query, tile.kv_head * a.gqa_heads + row % a.rows_per_query, query_slot(f, tile.s, query)};
}

/// The least range that holds those of all the tile's rows. Every lane of a simdgroup calls this.
FOVEAL_INLINE KeyRange keys_of(const constant Attention& a, Features f, Tile tile, int lane) {
  const int first = row_of(a, f, tile, 0).query;
  const int last = row_of(a, f, tile, tile.rows).query;
  if (!has(f, Option::key_ranges)) {
    return {visible_keys(a, f, tile.s, first).lo, visible_keys(a, f, tile.s, last).hi};
  }
  KeyRange all = {tile.s.keys, 0};
  for (int query = first + lane; query <= last; query += kLanes) {
    const KeyRange own = visible_keys(a, f, tile.s, query);
    if (own.lo < own.hi) all = {min(all.lo, own.lo), max(all.hi, own.hi)};
  }
  FOVEAL_UNROLL
  for (ushort distance = 1; distance < kLanes; distance *= 2) {
    all.lo = min(all.lo, simd_shuffle_xor(all.lo, distance));
    all.hi = max(all.hi, simd_shuffle_xor(all.hi, distance));
  }
  // All lanes now have the same range, and the broadcast tells the compiler so.
  return {simd_broadcast_first(all.lo), simd_broadcast_first(all.hi)};
}

}  // namespace kernels
