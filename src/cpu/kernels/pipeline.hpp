// Prefill on a matrix unit (AMX) that runs beside the vector units, as a software pipeline over the
// panels A, B, C, ... of a tile. The softmax of one panel is done row by row between the blocks of
// its neighbours' products:
//
//   turn           0          1                  2                  3
//   matrix unit    S = Q K^T  S = Q K^T of B     O += P V of A      O += P V of B
//                  of A                          S = Q K^T of C     S = Q K^T of D
//   vector units              P = softmax of A   P = softmax of B   P = softmax of C
#pragma once

#include "cpu/kernels/prefill.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Its tasks have one key head.
template <class Products>
class PipelinedEngine {
  static_assert(Products::kPanelRows % kPanelRowMultiple == 0);

 public:
  PipelinedEngine(const Job& job, const Task& task, const Scratch& scratch)
      : p_(*job.problem), task_(task), scratch_(scratch), products_(p_, task, scratch) {
    products_.load_queries({0, task.rows()});
  }

  void attend(const KeyTile& tile, const KeyTile& next, const Scorer& scorer,
              const OnlineSoftmax& softmax) {
    tile_ = &tile;
    scorer_ = &scorer;
    softmax_ = &softmax;
    const int head = task_.kv_heads.first;
    products_.load(keys_of(p_, tile, head), values_of(p_, tile, head));
    upcoming_.spread_over(enqueue_after(p_, task_, scratch_, tile, 0, next, upcoming_));

    Stage accumulating;
    in_softmax_ = {};
    for (int row = 0, turn = 0;; ++turn) {
      const Stage scoring = next_stage(row, turn % 2);
      if (!scoring && !in_softmax_ && !accumulating) return;
      overlap_stages(scoring, accumulating);
      accumulating = std::exchange(in_softmax_, scoring);
    }
  }

 private:
  /// A panel, and its half of the double buffers.
  struct Stage {
    Panel panel;
    KeyRange scored;
    Matrix scores;
    Matrix probabilities;
    bool needs_finish = false;

    explicit operator bool() const { return panel.rows.count > 0; }
    [[nodiscard]] int64_t size() const {
      return int64_t{round_up(panel.rows.count, Products::kPanelRows / 2)} * scored.size();
    }
  };

  /// The first panel from `row` on that sees any of the tile.
  Stage next_stage(int& row, int half) const {
    while (row < task_.rows()) {
      const Span rows{row, std::min(Products::kPanelRows, task_.rows() - row)};
      row += rows.count;
      const Panel panel = scorer_->panel(*tile_, rows);
      if (panel.columns.empty()) continue;
      const KeyRange scored = whole_blocks(panel.columns, Products::kColumns);
      const int first = half * Products::kPanelRows;
      return {panel, scored, scratch_.scores.from(first), products_.probabilities().from(first),
              scorer_->changes(panel, scored)};
    }
    return {};
  }

  void overlap_stages(const Stage& scoring, const Stage& accumulating) {
    const int64_t work = scoring.size() * p_.d + accumulating.size() * p_.dv;
    terms_.clear();
    if (scoring) scorer_->enqueue(*tile_, scoring.panel, terms_);
    terms_.spread_over(work);
    rows_done_ = 0;
    work_per_row_ = work / (in_softmax_ ? in_softmax_.panel.rows.count : Products::kPanelRows);
    int64_t credit = 0;
    const auto between_blocks = [&](int done) {
      if ((credit += done) >= work_per_row_) credit = spend(credit);
    };
    if (accumulating) {
      products_.accumulate(accumulating.panel.rows, accumulating.panel.columns,
                           accumulating.probabilities, between_blocks);
    }
    if (scoring)
      products_.score(scoring.panel.rows, scoring.scored, scoring.scores, between_blocks);
    while (rows_done_ < in_softmax_.panel.rows.count) spend(work_per_row_);
  }

  /// Does one row of the softmax for each `work_per_row_` multiplications in `credit`, which the
  /// matrix unit has been given. Returns the rest of them.
  HWY_NOINLINE int64_t spend(int64_t credit) {
    const Stage& stage = in_softmax_;
    const int64_t earned = credit;
    while (rows_done_ < stage.panel.rows.count && credit >= work_per_row_) {
      const int i = rows_done_++;
      const int row = stage.panel.rows.first + i;
      if (stage.needs_finish) scorer_->finish_row(*tile_, row, stage.scored, stage.scores[i]);
      softmax_->update_max(row, stage.scored, stage.scores[i]);
      softmax_->exponentiate_row<typename Products::Probabilities>(
          row, stage.scored, stage.scores[i], stage.probabilities[i]);
      credit -= work_per_row_;
    }
    if (rows_done_ == stage.panel.rows.count) credit = 0;
    upcoming_.advance(earned - credit);
    terms_.advance(earned - credit);
    return credit;
  }

  const Problem& p_;
  const Task& task_;
  const Scratch& scratch_;
  Products products_;

  const KeyTile* tile_ = nullptr;
  const Scorer* scorer_ = nullptr;
  const OnlineSoftmax* softmax_ = nullptr;
  Stage in_softmax_;
  int rows_done_ = 0;
  int64_t work_per_row_ = 0;

  PrefetchQueue upcoming_;
  /// The bias and mask of the panel that is being scored.
  PrefetchQueue terms_;
};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
