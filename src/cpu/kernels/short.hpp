// Sequences whose keys fit one tile. The softmax needs no running state, so f32 queries, values and
// outputs are used where they lie, and a task takes many heads.
#pragma once

#include "cpu/kernels/matmul.hpp"
#include "cpu/kernels/rows.hpp"
#include "cpu/kernels/softmax.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

class ShortAttention {
 public:
  ShortAttention(const Problem& p, const Task& task, const Scratch& scratch, KeyRange keys)
      : p_(p), task_(task), scratch_(scratch), scorer_(p, task, scratch.rows) {
    tile_.locate(p, task, keys, 0, kMaxTileKeys);
  }

  void run() {
    const int per_head = task_.rows_per_head();
    for (int h = 0; h < task_.kv_heads.count; ++h) {
      const Matrix values = load(task_.kv_heads.first + h);
      foresee_after(h);
      for (int r = 0; r < per_head; r += kPanelRows) {
        const Span rows{h * per_head + r, std::min(kPanelRows, per_head - r)};
        attend_to_panel(scorer_.panel(tile_, rows), values);
      }
    }
  }

 private:
  static constexpr int kPanelRows = 4 * kBlockRows;

  /// Transposes the keys. Returns the values, from the tile's first filled column.
  [[nodiscard]] Matrix load(int head) const {
    if (tile_.filled.empty()) return {};
    keys_of(p_, tile_, head).read_transposed(scratch_.staged, scratch_.transposed_keys);
    const Columns values = values_of(p_, tile_, head);
    // Rows that are read many times are better off side by side.
    if (task_.rows_per_head() <= kPanelRows) {
      if (const std::optional<Matrix> direct = values.view(tile_.filled)) return *direct;
    }
    values.read(tile_.filled, scratch_.values);
    return scratch_.values;
  }

  void attend_to_panel(const Panel& panel, Matrix values) {
    const Row* rows = scratch_.rows + panel.rows.first;
    const int count = panel.rows.count;
    const std::optional<Matrix> direct = view(p_.out, p_.dv, rows);
    const Matrix outs = direct.value_or(scratch_.segment.outs);
    Mass masses[kPanelRows];
    float shares[kPanelRows];
    if (panel.columns.empty()) {
      for (int i = 0; i < count; ++i) close_row(p_, task_.sequence, rows[i], {});
    } else {
      const auto between_blocks = [&](int work) { upcoming_.advance(work); };
      const KeyRange scored = whole_vectors(panel.columns);
      // Without gaps between the rows, one loop takes all their exponentials.
      const Matrix weights{scratch_.scores[1], scored.size()};
      const Matrix by_column = weights.from(0, -scored.lo);
      multiply({.a = queries(rows, count),
                .b = scratch_.transposed_keys.from(0, scored.lo),
                .c = weights,
                .depth = p_.d},
               count, scored.size(), between_blocks);
      scorer_.finish(tile_, panel, scored, by_column);
      softmax(rows, count, weights, masses, shares);
      multiply({.a = by_column.from(0, panel.columns.lo),
                .b = values.from(panel.columns.lo - tile_.filled.lo),
                .c = outs,
                .depth = panel.columns.size()},
               count, p_.dv, between_blocks);
    }
    for (int i = 0; i < count; ++i) {
      // Even a weight of 0 lets in a NaN from a key that only other rows see.
      if (masses[i].sum == 0) {
        clear_vectors(outs[i], p_.dv);
      } else {
        add_value_bias(p_, rows[i], shares[i], outs[i]);
      }
      if (direct) continue;
      write_numbers(outs[i], 1, p_.dv, row_of(p_.out, p_, task_, rows[i]), p_.out.dtype,
                    p_.out.channel_stride);
    }
  }

  /// Replaces scores by normalized weights, which add up to `shares`.
  void softmax(const Row* rows, int count, Matrix x, Mass* masses, float* shares) const {
    const auto width = static_cast<int>(x.stride);
    for (int i = 0; i < count; ++i) {
      const float top = max_of(largest_of(x[i], {0, width}));
      masses[i].reference = top * scorer_.unit();
      const Vec reference = splat(finite_reference(top));
      for (int j = 0; j < width; j += kLanes) put(x[i] + j, get(x[i] + j) - reference);
    }
    const Exponential exponential(scorer_.unit());
    clear_vectors(x[count], (kInterleave - 1) * kLanes);
    for (float* at = x[0]; at < x[count]; at += kInterleave * kLanes) {
      Vec vectors[kInterleave];
      FOVEAL_UNROLL
      for (int v = 0; v < kInterleave; ++v) vectors[v] = get(at + v * kLanes);
      exponential.apply(vectors);
      FOVEAL_UNROLL
      for (int v = 0; v < kInterleave; ++v) put(at + v * kLanes, vectors[v]);
    }
    for (int i = 0; i < count; ++i) {
      Vec sum = get(x[i]);
      for (int j = kLanes; j < width; j += kLanes) sum += get(x[i] + j);
      masses[i].sum = sum_of(sum);
    }
    for (int i = 0; i < count; ++i) {
      const float factor = close_row(p_, task_.sequence, rows[i], masses[i]);
      shares[i] = factor * masses[i].sum;
      for (int j = 0; j < width; j += kLanes) put(x[i] + j, get(x[i] + j) * splat(factor));
    }
  }

  /// A panel's rows of q or out where they lie, if they can be used so.
  [[nodiscard]] std::optional<Matrix> view(const Rows& array, int channels, const Row* rows) const {
    if (task_.members.count > 1 && task_.queries.count > 1) return {};
    const int64_t stride = task_.members.count > 1 ? array.head_stride : array.token_stride;
    return in_place(array, channels, row_of(array, p_, task_, *rows), stride);
  }

  [[nodiscard]] Matrix queries(const Row* rows, int count) const {
    const std::optional<Matrix> direct = view(p_.q, p_.d, rows);
    if (direct && !p_.qkv_bias.q) return *direct;
    for (int i = 0; i < count; ++i) {
      read_query(p_, query_slot(p_, task_.sequence, rows[i].query), rows[i].head,
                 scratch_.queries[i]);
    }
    return scratch_.queries;
  }

  /// After the task's key head `h` comes the next one. This head's output comes before that.
  void foresee_after(int h) {
    const int per_head = task_.rows_per_head();
    const std::span<const Row> rows(scratch_.rows + int64_t{h} * per_head, per_head);
    upcoming_.clear();
    if (h + 1 < task_.kv_heads.count) {
      const int head = task_.kv_heads.first + h + 1;
      const std::span<const Row> later(rows.data() + per_head, per_head);
      keys_of(p_, tile_, head).foresee(upcoming_);
      foresee_rows(p_.q, p_.d, p_, task_, later, upcoming_);
      values_of(p_, tile_, head).foresee(upcoming_);
      foresee_rows(p_.out, p_.dv, p_, task_, later, upcoming_);
    }
    upcoming_.spread_over(int64_t{per_head} * tile_.filled.size() * (p_.d + p_.dv));
  }

  const Problem& p_;
  const Task& task_;
  const Scratch& scratch_;
  Scorer scorer_;
  KeyTile tile_;
  Lookahead upcoming_;
};

inline void attend_short(const Job& job, const Task& task, const Scratch& scratch) {
  [[maybe_unused]] const FlushToZero flush;
  const KeyRange keys = list_rows(*job.problem, task, scratch.rows);
  ShortAttention(*job.problem, task, scratch, keys).run();
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
