// Many rows against a tile. The tile is converted and laid out once, so that both products are
// plain register-blocked ones whatever the cache's format, and the rows pass over it in panels.
#pragma once

#include "cpu/kernels/attend.hpp"
#include "cpu/kernels/matmul.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// The products in f32.
class FloatProducts {
 public:
  static constexpr int kPanelRows = 4 * kBlockRows;
  /// Scores come in blocks of this many columns.
  static constexpr int kColumns = kLanes;

  FloatProducts(const Problem& p, const Task& task, const Scratch& scratch)
      : p_(p), scratch_(scratch) {
    read_queries(p, task, scratch);
  }

  void load(const Columns& keys, const Columns& values) const {
    keys.read_transposed(scratch_.staged, scratch_.transposed_keys);
    values.read(values.tile.filled, scratch_.values.from(values.tile.filled.lo));
  }

  template <class Callback>
  void score(Span rows, KeyRange scored, Callback between_blocks) const {
    multiply({.a = scratch_.queries.from(rows.first),
              .b = scratch_.transposed_keys.from(0, scored.lo),
              .c = scratch_.scores.from(0, scored.lo),
              .depth = p_.d},
             rows.count, scored.size(), between_blocks);
  }

  [[nodiscard]] WeightsInPlace weights() const { return {scratch_.scores}; }

  template <class Callback>
  void accumulate(Span rows, KeyRange columns, Callback between_blocks) const {
    multiply({.a = scratch_.scores.from(0, columns.lo),
              .b = scratch_.values.from(columns.lo),
              .c = scratch_.segment.outs.from(rows.first),
              .depth = columns.size(),
              .accumulate = true},
             rows.count, p_.dv, between_blocks);
  }

 private:
  const Problem& p_;
  const Scratch& scratch_;
};

template <class Products>
class PrefillEngine {
 public:
  PrefillEngine(const Job& job, const Task& task, const Scratch& scratch)
      : p_(*job.problem), task_(task), scratch_(scratch), products_(p_, task, scratch) {}

  void attend(const KeyTile& tile, const KeyTile& next, const Scorer& scorer,
              const OnlineSoftmax& softmax) {
    const int per_head = task_.rows_per_head();
    for (int h = 0; h < task_.kv_heads.count; ++h) {
      const int head = task_.kv_heads.first + h;
      products_.load(keys_of(p_, tile, head), values_of(p_, tile, head));
      foresee_after(tile, h, next);
      for (int r = 0; r < per_head; r += Products::kPanelRows) {
        const Span rows{h * per_head + r, std::min(Products::kPanelRows, per_head - r)};
        const Panel panel = scorer.panel(tile, rows);
        if (!panel.columns.empty()) attend_to_panel(tile, panel, scorer, softmax);
      }
    }
  }

 private:
  void attend_to_panel(const KeyTile& tile, const Panel& panel, const Scorer& scorer,
                       const OnlineSoftmax& softmax) {
    const KeyRange scored = whole_blocks(panel.columns, Products::kColumns);
    terms_.clear();
    scorer.foresee(tile, panel, terms_);
    terms_.spread_over(int64_t{panel.rows.count} * scored.size() * p_.d * 3 / 4);

    products_.score(panel.rows, scored, [&](int work) {
      upcoming_.advance(work);
      terms_.advance(work);
    });
    scorer.finish(tile, panel, scored, scratch_.scores);
    softmax.weigh(panel.rows, scored, scratch_.scores, products_.weights());
    products_.accumulate(panel.rows, panel.columns, [&](int work) { upcoming_.advance(work); });
  }

  /// After the task's key head `h` of `tile` comes its next head, the next tile or the output.
  void foresee_after(const KeyTile& tile, int h, const KeyTile& next) {
    const bool is_last = h + 1 == task_.kv_heads.count;
    const KeyTile& later = is_last ? next : tile;
    const int head = task_.kv_heads.first + (is_last ? 0 : h + 1);
    upcoming_.clear();
    keys_of(p_, later, head).foresee(upcoming_);
    values_of(p_, later, head).foresee(upcoming_);
    if (later.filled.empty()) {
      foresee_rows(p_.out, p_.dv, p_, task_, std::span(scratch_.rows, task_.rows()), upcoming_);
    }
    upcoming_.spread_over(int64_t{task_.rows_per_head()} * tile.filled.size() * (p_.d + p_.dv) * 3 /
                          4);
  }

  const Problem& p_;
  const Task& task_;
  const Scratch& scratch_;
  Products products_;
  Lookahead upcoming_;
  /// The bias and mask of the current panel.
  Lookahead terms_;
};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
