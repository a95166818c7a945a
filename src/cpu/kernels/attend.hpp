// One task of attention, as in FlashAttention: a block of rows passes over its keys tile by tile
// with an online softmax. The sums restart with each chunk of keys, and chunks are then combined.
// Under split-KV (flash decoding) a task has only one split of the keys, and splits are combined
// in the same way. `Engine` does the work on a tile:
//
//   Engine(job, task, scratch)               is made for one task
//   attend(tile, next, scorer, softmax)      S = Q K^T, P = exp(S - m), O += P V, in scratch.chunk
#pragma once

#include "cpu/kernels/non_finite.hpp"
#include "cpu/kernels/softmax.hpp"
#include "cpu/kernels/tile_cursor.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Where rows see their whole windows, panels start at multiples of this many rows of a key head.
inline constexpr int kPanelRowMultiple = 8;

template <class Engine>
class Attention {
 public:
  Attention(const Job& job, const Task& task, const Scratch& scratch)
      : job_(job), p_(*job.problem), task_(task), scratch_(scratch) {}

  void run() {
    KeyRange all_keys = list_rows(p_, task_, scratch_.rows);
    const VisibleCells cells(job_, task_, scratch_);
    tiles_[0].cells = tiles_[1].cells = cells.of_rows();
    if (job_.schedule.splits > 1 || blocks_touched(all_keys, kChunkKeys).count > 1) {
      all_keys = cells.trim(all_keys);
    }
    const int splits = splits_of(all_keys);
    if (task_.split >= splits) return;
    const KeyRange keys = splits == 1 ? all_keys : own_split(all_keys, splits);
    Engine engine(job_, task_, scratch_);

    if (splits == 1 && !p_.extra && blocks_touched(keys, kChunkKeys).count <= 1) {
      attend_to_chunk(engine, keys, cells.enter(keys));
      return write_results(scratch_.chunk);
    }
    const Partials total = splits == 1 ? scratch_.total : partials_of(task_.split);
    clear(total, task_.rows(), p_.dv);
    for (int start = keys.lo & -kChunkKeys; start < keys.hi; start += kChunkKeys) {
      if (scratch_.feed->is_cancelled()) return;
      const KeyRange chunk = overlap(keys, {start, start + kChunkKeys});
      const uint64_t shown = cells.enter(chunk);
      if (shown == 0) continue;
      attend_to_chunk(engine, chunk, shown);
      combine(total, scratch_.chunk, task_.rows(), p_.dv);
    }
    tiles_[0].is_extra = tiles_[1].is_extra = true;
    tiles_[0].cells = tiles_[1].cells = nullptr;
    for (int start = 0; start < p_.extra.index_count; start += kChunkKeys) {
      if (scratch_.feed->is_cancelled()) return;
      const KeyRange entries = overlap({0, p_.extra.index_count}, {start, start + kChunkKeys});
      attend_to_chunk(engine, entries, cells_of(entries));
      combine(total, scratch_.chunk, task_.rows(), p_.dv);
    }
    if (splits == 1) return write_results(total);

    // Whichever split ends last combines them all, in a fixed order so that the bits repeat.
    if (job_.splits_done[task_.row_block].fetch_add(1, std::memory_order_acq_rel) + 1 < splits)
      return;
    for (int split = 1; split < splits; ++split) {
      combine(partials_of(0), partials_of(split), task_.rows(), p_.dv);
    }
    write_results(partials_of(0));
  }

 private:
  /// A result that is not finite may come from a hidden key, and is computed again carefully.
  void attend_to_chunk(Engine& engine, KeyRange keys, uint64_t shown) {
    for (const bool is_careful : {false, true}) {
      tiles_[0].is_careful = tiles_[1].is_careful = is_careful;
      attend_to_tiles(engine, TileCursor(job_, task_, keys, shown, tiles_[0].is_extra));
      if (is_chunk_finite()) return;
    }
  }

  [[nodiscard]] bool is_chunk_finite() const {
    // A non-finite value reaches every row of its panel, so one row of each panel tells of all.
    const int per_head = task_.rows_per_head();
    const int step = tiles_[0].cells != nullptr || tiles_[0].is_extra ? 1 : kPanelRowMultiple;
    for (int first = 0; first < task_.rows(); first += per_head) {
      Matrix sampled = scratch_.chunk.outs.from(first);
      sampled.stride *= step;
      if (!has_finite_sum(sampled, ceil_div(per_head, step), p_.dv)) return false;
    }
    // A NaN score under a bias of -inf spoils only its own row, and shows in the row sum.
    return !p_.bias || has_finite_sum({scratch_.lane_sums}, 1, task_.rows() * kLanes);
  }

  void attend_to_tiles(Engine& engine, TileCursor cursor) {
    const Scorer scorer(p_, task_, scratch_.rows);
    const OnlineSoftmax softmax(p_, task_, scratch_, scorer.deferred_scale());
    KeyTile* tile = &tiles_[0];
    KeyTile* next = &tiles_[1];
    softmax.begin_chunk();
    for (bool has_tile = cursor.next(*tile); has_tile; std::swap(tile, next)) {
      has_tile = cursor.next(*next);
      if (!tile->filled.empty()) engine.attend(*tile, *next, scorer, softmax);
      if (tile->is_careful) add_non_finite(*tile);
    }
    softmax.end_chunk();
  }

  void add_non_finite(const KeyTile& tile) const {
    const int per_head = task_.rows_per_head();
    for (int h = 0, first = tile.rows.first; h < task_.kv_heads.count; ++h, first += per_head) {
      add_non_finite_values(p_, task_.sequence, tile, task_.kv_heads.first + h,
                            std::span(scratch_.rows + first, tile.rows.count),
                            scratch_.chunk.outs.from(first));
    }
  }

  /// out = O / l.
  void write_results(Partials results) const {
    for (int r = 0; r < task_.rows(); ++r) {
      add_value_bias(p_, scratch_.rows[r], results.stats[r].sum, results.outs[r]);
      const float factor = close_row(p_, task_.sequence, scratch_.rows[r], results.stats[r]);
      write_numbers(results.outs[r], factor, p_.dv, row_of(p_.out, p_, task_, scratch_.rows[r]),
                    p_.out.dtype, p_.out.channel_stride);
    }
  }

  static Span blocks_touched(KeyRange keys, int size) {
    if (keys.empty()) return {};
    return {keys.lo / size, (keys.hi - 1) / size - keys.lo / size + 1};
  }
  /// Splits are made of whole blocks of this many keys.
  [[nodiscard]] int split_block() const {
    return p_.batch_invariant ? kChunkKeys : job_.schedule.tile_keys;
  }
  /// A short sequence leaves some of the schedule's splits unused.
  [[nodiscard]] int splits_of(KeyRange keys) const {
    return clamp(blocks_touched(keys, split_block()).count, 1, job_.schedule.splits);
  }
  [[nodiscard]] KeyRange own_split(KeyRange keys, int splits) const {
    const Span blocks = blocks_touched(keys, split_block());
    const auto start = [&](int64_t split) {
      int64_t before = blocks.count * split / splits;
      if (job_.schedule.tapers) {
        // Beyond one block each, the sizes fall in equal steps.
        before = split +
                 (blocks.count - splits) * split * (2 * int64_t{splits} - split) / splits / splits;
      }
      return static_cast<int>(blocks.first + before) * split_block();
    };
    return overlap(keys, {start(task_.split), start(task_.split + 1)});
  }
  [[nodiscard]] Partials partials_of(int split) const {
    return job_.splits.from((task_.row_block * job_.schedule.splits + split) *
                            job_.schedule.rows());
  }

  const Job& job_;
  const Problem& p_;
  const Task& task_;
  const Scratch& scratch_;
  KeyTile tiles_[2];
};

template <class Engine>
void attend(const Job& job, const Task& task, const Scratch& scratch) {
  [[maybe_unused]] const FlushToZero flush;
  Attention<Engine>(job, task, scratch).run();
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
