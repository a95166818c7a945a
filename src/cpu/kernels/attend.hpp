// One task of attention. `Engine` supplies the two matrix products; all the rest is common.
//
//   Engine(job, task, scratch)        reads the task's queries
//   Engine::kRows                     the rows of a panel
//   load(tile, head, next, next_head) makes one key head of a tile current; the other comes next
//   score(rows, columns)              scratch.scores = queries x keys, on whole vectors of columns
//   accumulate(rows, columns)         scratch.segment.outs += scratch.scores x values
#pragma once

#include "cpu/kernels/softmax.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Lists the task's rows by key head, then query. Returns the keys or entries that it must visit.
inline KeyRange list_rows(const Problem& p, const Task& task, Row* rows) {
  const int64_t per_head = task.rows_per_head();
  const int group = p.group();
  KeyRange keys;
  for (int i = 0; i < task.queries.count; ++i) {
    const int query = task.queries.first + i;
    const KeyRange visible = visible_keys(p, task.sequence, query);
    keys = hull(keys, visible);
    for (int h = 0; h < task.kv_heads.count; ++h) {
      Row* to = rows + h * per_head + int64_t{i} * task.members.count;
      const int first_head = (task.kv_heads.first + h) * group + task.members.first;
      for (int m = 0; m < task.members.count; ++m) to[m] = {query, first_head + m, visible};
    }
  }
  return p.indices && !keys.empty() ? KeyRange{0, p.index_count} : keys;
}

/// Reads the task's queries as scaled f32.
inline void read_queries(const Problem& p, const Task& task, const Scratch& scratch) {
  constexpr int kAhead = 4;
  const int64_t bytes = int64_t{p.d} * stride_bytes(p.q.dtype);
  for (int r = 0; r < task.rows(); ++r) {
    const Row& row = scratch.rows[r];
    const Row& later = scratch.rows[std::min(r + kAhead, task.rows() - 1)];
    prefetch(p.q.row(query_slot(p, task.sequence, later.query), later.head), bytes);
    read_row(p.q, query_slot(p, task.sequence, row.query), row.head, p.d, scratch.queries[r]);
    scale_floats(scratch.queries[r], round_up(p.d, kLanes), p.scale);
  }
}

template <class Engine>
class Attention {
 public:
  Attention(const Job& job, const Task& task, const Scratch& scratch)
      : job_(job), p_(*job.problem), task_(task), scratch_(scratch) {}

  void run() {
    const KeyRange all_keys = list_rows(p_, task_, scratch_.rows);
    const int splits = splits_of(all_keys);
    if (task_.split >= splits) return;
    const KeyRange keys = splits == 1 ? all_keys : own_split(all_keys, splits);
    Engine engine(job_, task_, scratch_);

    if (splits == 1 && blocks_touched(keys, kSegmentKeys).count <= 1) {
      sweep_segment(engine, keys);
      return write_results(scratch_.segment);
    }
    const Partials total = splits == 1 ? scratch_.total : partials_of(task_.split);
    clear(total, task_.rows(), p_.dv);
    for (int start = keys.lo & -kSegmentKeys; start < keys.hi; start += kSegmentKeys) {
      sweep_segment(engine, overlap(keys, {start, start + kSegmentKeys}));
      fold(total, scratch_.segment, task_.rows(), p_.dv);
    }
    if (splits == 1) return write_results(total);

    // Whichever split ends last folds them all, always in the same order.
    if (job_.splits_done[task_.unit].fetch_add(1, std::memory_order_acq_rel) + 1 < splits) return;
    for (int split = 1; split < splits; ++split) {
      fold(partials_of(0), partials_of(split), task_.rows(), p_.dv);
    }
    write_results(partials_of(0));
  }

 private:
  void sweep_segment(Engine& engine, KeyRange keys) {
    clear(scratch_.segment, task_.rows(), p_.dv);
    for (int r = 0; r < task_.rows(); ++r) put(scratch_.lane_sums[r], zero());

    const int size = job_.schedule.tile_keys;
    KeyTile* tile = &tiles_[0];
    KeyTile* next = &tiles_[1];
    tile->locate(p_, task_, keys, keys.lo & -size, size);
    for (; tile->first < keys.hi; std::swap(tile, next)) {
      next->locate(p_, task_, keys, tile->first + size, size);
      if (!tile->filled.empty()) attend_to_tile(engine, *tile, *next);
    }
    for (int r = 0; r < task_.rows(); ++r) {
      scratch_.segment.masses[r].sum = sum_of(get(scratch_.lane_sums[r]));
    }
  }

  void attend_to_tile(Engine& engine, const KeyTile& tile, const KeyTile& next) {
    const int per_head = task_.rows_per_head();
    const auto [first_head, heads] = task_.kv_heads;
    for (int h = 0; h < heads; ++h) {
      const bool is_last = h + 1 == heads;
      engine.load(tile, first_head + h, is_last ? next : tile, first_head + (is_last ? 0 : h + 1));
      for (int r = 0; r < per_head; r += Engine::kRows) {
        const Span panel{h * per_head + r, std::min(Engine::kRows, per_head - r)};
        KeyRange columns;
        for (int i = 0; i < panel.count; ++i) {
          columns = hull(columns, tile.columns_seen_by(scratch_.rows[panel.first + i]));
        }
        if (columns.empty()) continue;
        engine.score(panel, columns);
        weigh_panel(tile, panel, whole_vectors(columns));
        engine.accumulate(panel, columns);
      }
    }
  }

  void weigh_panel(const KeyTile& tile, Span panel, KeyRange scored) {
    const bool is_general = p_.has_general_scores();
    for (int i = 0; i < panel.count; ++i) {
      const int r = panel.first + i;
      float* scores = scratch_.scores[i];
      const KeyRange seen = tile.columns_seen_by(scratch_.rows[r]);
      if (seen.empty()) {
        clear_vectors(scores + scored.lo, scored.size());
        continue;
      }
      if (is_general) adjust_scores(p_, task_.sequence, scratch_.rows[r], tile, seen, scores);
      hide_edges(scores, seen);
      const KeyRange vectors = whole_vectors(seen);
      weigh(
          scores, vectors,
          {&scratch_.segment.masses[r].reference, scratch_.lane_sums[r], scratch_.segment.outs[r]},
          p_.dv);
      clear_vectors(scores + scored.lo, vectors.lo - scored.lo);
      clear_vectors(scores + vectors.hi, scored.hi - vectors.hi);
    }
  }

  void write_results(Partials results) const {
    for (int r = 0; r < task_.rows(); ++r) {
      write_result(p_, task_.sequence, scratch_.rows[r], results.masses[r], results.outs[r]);
    }
  }

  static Span blocks_touched(KeyRange keys, int size) {
    if (keys.empty()) return {};
    return {keys.lo / size, (keys.hi - 1) / size - keys.lo / size + 1};
  }
  /// Splits are made of whole blocks of this many keys.
  [[nodiscard]] int split_block() const {
    return p_.batch_invariant ? kSegmentKeys : job_.schedule.tile_keys;
  }
  /// A short sequence leaves some of the schedule's splits unused.
  [[nodiscard]] int splits_of(KeyRange keys) const {
    return clamp(blocks_touched(keys, split_block()).count, 1, job_.schedule.splits);
  }
  [[nodiscard]] KeyRange own_split(KeyRange keys, int splits) const {
    const Span blocks = blocks_touched(keys, split_block());
    const auto start = [&](int64_t split) {
      return static_cast<int>(blocks.first + blocks.count * split / splits) * split_block();
    };
    return overlap(keys, {start(task_.split), start(task_.split + 1)});
  }
  [[nodiscard]] Partials partials_of(int split) const {
    return job_.splits.from((task_.unit * job_.schedule.splits + split) * job_.schedule.rows());
  }

  const Job& job_;
  const Problem& p_;
  const Task& task_;
  const Scratch& scratch_;
  KeyTile tiles_[2];
};

template <class Engine>
void attend(const Job& job, const Task& task, const Scratch& scratch) {
  Attention<Engine>(job, task, scratch).run();
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
