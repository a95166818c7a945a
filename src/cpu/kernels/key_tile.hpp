// Where the keys of a tile are stored. This hides dense, packed, paged and listed keys.
#pragma once

#include <bit>

#include "cpu/kernels/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

HWY_INLINE KeyRange overlap(KeyRange a, KeyRange b) {
  return {std::max(a.lo, b.lo), std::min(a.hi, b.hi)};
}

/// The smallest range that holds both.
HWY_INLINE KeyRange hull(KeyRange a, KeyRange b) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  return {std::min(a.lo, b.lo), std::max(a.hi, b.hi)};
}

/// The keys from the first to the last of some cells, in the chunk that starts at key `chunk`.
HWY_INLINE KeyRange keys_in(uint64_t cells, int chunk) {
  return {chunk + std::countr_zero(cells) * kCellKeys,
          chunk + kChunkKeys - std::countl_zero(cells) * kCellKeys};
}

/// Key j of the sequence is in column `j - first`. Listed keys fill the columns from 0 instead.
struct KeyTile {
  int first = 0;
  bool is_listed = false;
  /// Whether the keys are the extra segment's.
  bool is_extra = false;
  /// Whether adjacent columns are adjacent tokens of one array.
  bool is_evenly_spaced = false;
  /// Whether a hidden key may hold a NaN or an infinity: see non_finite.hpp.
  bool is_careful = false;
  /// The columns that hold a key.
  KeyRange filled;
  /// The rows of each key head that the tile is for.
  Span rows;
  /// For each row of the task, if a mask or `key_ranges` may hide parts of the tile.
  const RowCells* cells = nullptr;
  int keys[kMaxTileKeys];
  Slot slots[kMaxTileKeys];

  /// Takes the keys in `wanted`, or those entries of `indices`, from `start` to `start + size`.
  void locate(const Problem& p, const Task& task, KeyRange wanted, int start, int size) {
    const Sequence& s = task.sequence;
    const KeyRange range = overlap(wanted, {start, start + size});
    first = start;
    is_listed = p.indices || is_extra;
    is_evenly_spaced = !is_listed && !p.page_table;
    filled = {};
    rows = {0, task.rows_per_head()};
    if (range.empty()) return;
    if (is_extra) {
      for (int entry = range.lo; entry < range.hi; ++entry) {
        const int key = extra_key(p.extra, query_slot(p, s, task.queries.first), entry);
        if (key >= 0) slots[filled.hi++] = extra_slot(p.extra, s, key);
      }
      return;
    }
    if (is_listed) {
      const Slot query = query_slot(p, s, task.queries.first);
      const KeyRange visible = visible_keys(p, s, task.queries.first);
      for (int entry = range.lo; entry < range.hi; ++entry) {
        const int key = p.indices.integer(query.outer, query.token, entry);
        if (visible.contains(key)) keys[filled.hi++] = key;
      }
    } else {
      filled = {range.lo - start, range.hi - start};
      for (int j = filled.lo; j < filled.hi; ++j) keys[j] = start + j;
    }
    if (is_evenly_spaced) {
      const Slot origin = key_slot(p, s, range.lo);
      const int token = origin.token - filled.lo;
      for (int j = filled.lo, end = filled.hi; j < end; ++j) slots[j] = {origin.outer, token + j};
      return;
    }
    for (int j = filled.lo; j < filled.hi; ++j) slots[j] = key_slot(p, s, keys[j]);
  }

  /// Listed keys are all visible to the tile's rows.
  [[nodiscard]] KeyRange columns_within(KeyRange visible) const {
    if (is_listed) return filled;
    return overlap(filled, {visible.lo - first, visible.hi - first});
  }

  [[nodiscard]] uint64_t cells_at(KeyRange columns) const {
    return cells_of({first + columns.lo, first + columns.hi});
  }

  /// `columns` from the first to the last of the `shown` cells among them.
  [[nodiscard]] KeyRange trim(KeyRange columns, uint64_t shown) const {
    shown &= cells_at(columns);
    if (shown == 0) return {};
    return overlap(columns, keys_in(shown, (first & -kChunkKeys) - first));
  }
};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
