// Which tiles a task visits: only those with a key that one of its rows sees.
#pragma once

#include "cpu/kernels/key_tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Joins each row's range with the maps of the mask and the bias, a chunk at a time.
class VisibleCells {
 public:
  VisibleCells(const Job& job, const Task& task, const Scratch& scratch)
      : maps_(job.maps),
        block_mask_(job.problem->block_mask),
        task_(task),
        rows_(scratch.rows),
        cells_(scratch.cells) {
    const Problem& p = *job.problem;
    if (!maps_ && !(p.key_ranges && task.queries.count > 1)) cells_ = nullptr;
    for (int r = 0; maps_.skips_faint && r < task.rows(); ++r) {
      cells_[r].skips_faint = sees_strong_key(rows_[r], p.max_keys);
    }
  }

  /// For the chunk that was entered last. Null if the rows see their whole windows.
  [[nodiscard]] const RowCells* of_rows() const { return cells_; }

  /// Moves to the chunk that holds `keys`. Returns their cells that any row sees.
  [[nodiscard]] uint64_t enter(KeyRange keys) const {
    if (cells_ == nullptr || keys.empty()) return cells_of(keys);
    const int chunk = keys.lo / kChunkKeys;
    uint64_t any = 0;
    BlockCells blocks(block_mask_, task_.sequence.index, keys);
    for (int r = 0, count = task_.rows(); r < count; ++r) {
      const Row& row = rows_[r];
      uint64_t shown = cells_of(overlap(keys, row.visible));
      cells_[r].full_in_mask = cells_[r].full_in_bias = 0;
      if (maps_.mask || maps_.has_blocks) {
        const Cells mask =
            maps_.mask ? row_in(maps_.mask, row)[chunk] : blocks.of_row(row.head, row.query);
        shown &= mask.shown;
        cells_[r].full_in_mask = mask.full;
      }
      if (maps_.bias) {
        const Cells& bias = row_in(maps_.bias, row)[chunk];
        shown &= maps_.skips_faint && cells_[r].skips_faint ? bias.strong : bias.shown;
        cells_[r].full_in_bias = bias.full;
      }
      any |= cells_[r].shown = shown;
    }
    return any;
  }

  /// `keys` without the hidden cells at both ends, so that splits share out what is left.
  [[nodiscard]] KeyRange trim(KeyRange keys) const {
    if (!maps_) return keys;
    KeyRange shown;
    for (int start = keys.lo & -kChunkKeys; start < keys.hi; start += kChunkKeys) {
      shown = hull(shown, keys_in(enter(overlap(keys, {start, start + kChunkKeys})), start));
    }
    return shown.empty() ? shown : overlap(keys, shown);
  }

 private:
  [[nodiscard]] const Cells* row_in(const MaskMap& map, const Row& row) const {
    return map.row(task_.sequence.index, row.head, row.query);
  }

  /// Only a cell that is wholly within the row's range is sure to have its strong key there.
  [[nodiscard]] bool sees_strong_key(const Row& row, int max_keys) const {
    const KeyRange inner{round_up(row.visible.lo, kCellKeys),
                         row.visible.hi == max_keys ? max_keys : row.visible.hi & -kCellKeys};
    const Cells* chunks = row_in(maps_.bias, row);
    for (int start = inner.lo & -kChunkKeys; start < inner.hi; start += kChunkKeys) {
      const uint64_t within = cells_of(overlap(inner, {start, start + kChunkKeys}));
      if ((chunks[start / kChunkKeys].strong & within) != 0) return true;
    }
    return false;
  }

  const MaskMaps& maps_;
  const MaskBlocks& block_mask_;
  const Task& task_;
  const Row* rows_;
  RowCells* cells_;
};

/// Walks over the `shown` cells of some keys in one chunk. Entries of the extra segment are walked
/// once for each run of queries that list the same keys.
class TileCursor {
 public:
  TileCursor(const Job& job, const Task& task, KeyRange keys, uint64_t shown, bool is_extra)
      : p_(*job.problem),
        task_(task),
        part_(task),
        size_(job.schedule.tile_keys),
        keys_(keys),
        shown_(shown),
        left_(shown) {
    if (is_extra) take_queries(task.queries.first);
  }

  /// At the end it returns false, and leaves the tile empty.
  bool next(KeyTile& tile) {
    if (left_ == 0 && part_.queries.end() < task_.queries.end()) take_queries(part_.queries.end());
    if (left_ == 0) {
      tile.locate(p_, part_, {}, keys_.hi, size_);
      return false;
    }
    const int chunk = keys_.lo & -kChunkKeys;
    const int start = keys_in(left_, chunk).lo & -size_;
    uint64_t taken = left_ & cells_of({start, start + size_});
    // A gap of two cells ends a tile early. That regroups the sums, which changes their last bits.
    if (!p_.batch_invariant) {
      const uint64_t gaps = ~(taken | taken >> 1) & (kAllCells << std::countr_zero(taken));
      taken &= (gaps & -gaps) - 1;
    }
    left_ &= ~taken;
    tile.locate(p_, part_, overlap(keys_, keys_in(taken, chunk)), start, size_);
    tile.rows.first = (part_.queries.first - task_.queries.first) * task_.members.count;
    return true;
  }

 private:
  void take_queries(int first) {
    int end = first + 1;
    while (end < task_.queries.end() && list_the_same(first, end)) ++end;
    part_.queries = {first, end - first};
    left_ = shown_;
  }

  [[nodiscard]] bool list_the_same(int query, int other) const {
    const Slot a = query_slot(p_, task_.sequence, query);
    const Slot b = query_slot(p_, task_.sequence, other);
    for (int entry = keys_.lo; entry < keys_.hi; ++entry) {
      if (extra_key(p_.extra, a, entry) != extra_key(p_.extra, b, entry)) return false;
    }
    return true;
  }

  const Problem& p_;
  const Task& task_;
  /// The task with only the queries that the current tiles are for.
  Task part_;
  int size_;
  KeyRange keys_;
  uint64_t shown_;
  uint64_t left_;
};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
