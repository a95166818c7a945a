// Sequences whose keys fit one tile. The softmax need not be online, so f32 queries, values and
// outputs are used where they lie, and a task takes many heads.
#pragma once

#include "cpu/kernels/matmul.hpp"
#include "cpu/kernels/next_task.hpp"
#include "cpu/kernels/non_finite.hpp"
#include "cpu/kernels/softmax.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

class ShortAttention {
 public:
  ShortAttention(const Problem& p, const Task& task, const Scratch& scratch, KeyRange keys)
      : p_(p), task_(task), scratch_(scratch), scorer_(p, task, scratch.rows) {
    tile_.locate(p, task, keys, 0, kTileKeys);
  }

  void run() {
    const int per_head = task_.rows_per_head();
    if (const Task* next = scratch_.feed->peek()) enqueue(*next);
    for (int h = 0; h < task_.kv_heads.count; ++h) {
      upcoming_.advance(per_head * tile_.filled.size() * kPassWork);
      if (attend_to_head(h)) continue;
      // The later heads probably have the same padding, so the tile stays careful for them.
      tile_.is_careful = true;
      attend_to_head(h);
    }
  }

 private:
  static constexpr int kPanelRows = 4 * kBlockRows;
  /// A pass over the scores takes about as long as this many multiplications for each.
  static constexpr int kPassWork = 8;

  /// For each row of a panel: the row max m, the row sum l and the factor 1 / l, with any sink.
  struct PanelStats {
    float maxima[kMaxPanelRows];
    float sums[kMaxPanelRows];
    float factors[kMaxPanelRows];
  };

  /// Returns false if the head has to be done again, carefully.
  bool attend_to_head(int h) {
    const int per_head = task_.rows_per_head();
    const Matrix values = load(task_.kv_heads.first + h);
    for (int r = 0; r < per_head; r += kPanelRows) {
      const Span rows{h * per_head + r, std::min(kPanelRows, per_head - r)};
      if (!attend_to_panel(scorer_.panel(tile_, rows), values)) return false;
    }
    return true;
  }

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

  bool attend_to_panel(const Panel& panel, Matrix values) {
    const Row* rows = scratch_.rows + panel.rows.first;
    const int count = panel.rows.count;
    const std::optional<Matrix> direct = view(p_.out, p_.dv, rows);
    const Matrix outs = direct.value_or(scratch_.chunk.outs);
    PanelStats stats;
    clear_vectors(stats.sums, count);
    if (panel.columns.empty()) {
      for (int i = 0; i < count; ++i) {
        close_row(p_, task_.sequence, rows[i], {});
        clear_vectors(outs[i], p_.dv);
        stats.factors[i] = 0;
      }
    } else {
      const auto between_blocks = [&](int work) { upcoming_.advance(work); };
      const KeyRange scored = whole_vectors(panel.columns);
      const Matrix scores = scratch_.scores.from(0, scored.lo);
      // S = Q K^T
      multiply({.a = queries(rows, count),
                .b = scratch_.transposed_keys.from(0, scored.lo),
                .c = scores,
                .depth = p_.d},
               count, scored.size(), between_blocks);
      // S = scale * S, with the options and -inf for hidden keys
      scorer_.finish(tile_, panel, scored, scratch_.scores);
      // P = exp(S - m) / l. With a constant width there are no loops within a row.
      if (scored.size() == kLanes) {
        softmax(rows, count, scores, kLanes, stats);
      } else {
        softmax(rows, count, scores, scored.size(), stats);
      }
      // O = P V
      multiply({.a = scratch_.scores.from(0, panel.columns.lo),
                .b = values.from(panel.columns.lo - tile_.filled.lo),
                .c = outs,
                .depth = panel.columns.size()},
               count, p_.dv, between_blocks);
      if (tile_.is_careful) {
        add_non_finite_values(p_, task_.sequence, tile_, rows->head / p_.group(),
                              std::span(rows, count), outs);
      } else if (!panel.is_uniform || p_.mask || p_.block_mask || p_.tree_mask || p_.bias) {
        // A non-finite value has reached every row of the panel, so the first tells of all.
        if (!has_finite_sum(outs, 1, p_.dv) || !has_finite_sum({stats.sums}, 1, count))
          return false;
      }
    }
    if (direct && !p_.qkv_bias.v) return true;
    for (int i = 0; i < count; ++i) {
      add_value_bias(p_, rows[i], stats.factors[i] * stats.sums[i], outs[i]);
      if (direct) continue;
      write_numbers(outs[i], 1, p_.dv, row_of(p_.out, p_, task_, rows[i]), p_.out.dtype,
                    p_.out.channel_stride);
    }
    return true;
  }

  /// Replaces scores by normalized probabilities. Four rows at a time share the steps across lanes.
  HWY_INLINE void softmax(const Row* rows, int count, Matrix x, int width, PanelStats& stats) {
    const Exponential exponential(scorer_.deferred_scale());
    const int fours = count & -4;
    for (int i = 0; i < fours; i += 4) find_maxima<4>(x.from(i), width, stats.maxima + i);
    for (int i = fours; i < count; ++i) find_maxima<1>(x.from(i), width, stats.maxima + i);
    upcoming_.advance(count * width * kPassWork);
    for (int i = 0; i < fours; i += 4) {
      exponentiate<4>(exponential, x.from(i), width, stats.maxima + i, stats.sums + i);
    }
    for (int i = fours; i < count; ++i) {
      exponentiate<1>(exponential, x.from(i), width, stats.maxima + i, stats.sums + i);
    }
    upcoming_.advance(count * width * kPassWork);
    find_factors(rows, count, stats);
    for (int i = 0; i < count; ++i) {
      const Vec factor = splat(stats.factors[i]);
      for (int j = 0; j < width; j += kLanes) put(x[i] + j, get(x[i] + j) * factor);
    }
  }

  HWY_INLINE void find_factors(const Row* rows, int count, PanelStats& stats) const {
    if (p_.lse || p_.sinks) {
      for (int i = 0; i < count; ++i) {
        const RowStats row_stats{stats.maxima[i] * scorer_.deferred_scale(), stats.sums[i]};
        stats.factors[i] = write_lse(p_, task_.sequence, rows[i], row_stats);
      }
      return;
    }
    for (int i = 0; i < count; i += kLanes) {
      const Vec sums = get(stats.sums + i);
      put(stats.factors + i, hn::IfThenZeroElse(sums == zero(), splat(1) / sums));
    }
  }

  template <int Count>
  HWY_INLINE static void find_maxima(Matrix x, int width, float* maxima) {
    Vec lanes[Count];
    FOVEAL_UNROLL
    for (int i = 0; i < Count; ++i) lanes[i] = largest_of(x[i], {0, width});
    if constexpr (Count == 4) {
      put_reduced<Largest>(maxima, lanes);
    } else {
      *maxima = max_of(*lanes);
    }
  }

  template <int Count>
  HWY_INLINE static void exponentiate(const Exponential& exponential, Matrix x, int width,
                                      const float* maxima, float* sums) {
    Vec row_maxima[Count];
    Vec lanes[Count];
    FOVEAL_UNROLL
    for (int i = 0; i < Count; ++i) {
      row_maxima[i] = splat(finite_max(maxima[i]));
      lanes[i] = zero();
    }
    for (int j = 0; j < width; j += kLanes) {
      Vec probabilities[Count];
      FOVEAL_UNROLL
      for (int i = 0; i < Count; ++i) probabilities[i] = get(x[i] + j) - row_maxima[i];
      exponential.apply(probabilities);
      FOVEAL_UNROLL
      for (int i = 0; i < Count; ++i) {
        put(x[i] + j, probabilities[i]);
        lanes[i] += probabilities[i];
      }
    }
    if constexpr (Count == 4) {
      put_reduced<Sum>(sums, lanes);
    } else {
      *sums = sum_of(*lanes);
    }
  }

  /// A panel's rows of q or out where they lie, if they can be used so.
  [[nodiscard]] std::optional<Matrix> view(const Rows& array, int channels, const Row* rows) const {
    const std::optional<int64_t> stride = row_stride(array, task_);
    if (!stride) return {};
    return in_place(array, channels, row_of(array, p_, task_, *rows), *stride);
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

  void enqueue(const Task& next) {
    enqueue_first_tile(p_, next, kTileKeys, upcoming_);
    enqueue_queries(p_.q, p_.d, p_, next, next.queries.count, upcoming_);
    enqueue_queries(p_.out, p_.dv, p_, next, next.queries.count, upcoming_);
    upcoming_.spread_over(int64_t{task_.rows()} * tile_.filled.size() *
                          (p_.d + p_.dv + 3 * kPassWork));
  }

  const Problem& p_;
  const Task& task_;
  const Scratch& scratch_;
  Scorer scorer_;
  KeyTile tile_;
  PrefetchQueue upcoming_;
};

inline void attend_short(const Job& job, const Task& task, const Scratch& scratch) {
  [[maybe_unused]] const FlushToZero flush;
  const KeyRange keys = list_rows(*job.problem, task, scratch.rows);
  ShortAttention(*job.problem, task, scratch, keys).run();
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
