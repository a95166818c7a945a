// Prefill on a matrix unit that runs beside the vector units. Three panels are in flight: while the
// unit scores one and accumulates another, the softmax of the one between fills its waits.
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
    upcoming_.spread_over(foresee_after(p_, task_, scratch_, tile, 0, next, upcoming_));

    Stage weighed;
    weighing_ = {};
    for (int row = 0, turn = 0;; ++turn) {
      const Stage scoring = next_stage(row, turn % 2);
      if (!scoring && !weighing_ && !weighed) return;
      overlap_stages(scoring, weighed);
      weighed = std::exchange(weighing_, scoring);
    }
  }

 private:
  /// A panel, and its half of the buffers.
  struct Stage {
    Panel panel;
    KeyRange scored;
    Matrix scores;
    Matrix weights;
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
      return {panel, scored, scratch_.scores.from(first), products_.weights().from(first),
              scorer_->changes(panel, scored)};
    }
    return {};
  }

  void overlap_stages(const Stage& scoring, const Stage& weighed) {
    const int64_t work = scoring.size() * p_.d + weighed.size() * p_.dv;
    terms_.clear();
    if (scoring) scorer_->foresee(*tile_, scoring.panel, terms_);
    terms_.spread_over(work);
    rows_weighed_ = 0;
    work_per_row_ = work / (weighing_ ? weighing_.panel.rows.count : Products::kPanelRows);
    int64_t credit = 0;
    const auto between_blocks = [&](int done) {
      if ((credit += done) >= work_per_row_) credit = spend(credit);
    };
    if (weighed) {
      products_.accumulate(weighed.panel.rows, weighed.panel.columns, weighed.weights,
                           between_blocks);
    }
    if (scoring)
      products_.score(scoring.panel.rows, scoring.scored, scoring.scores, between_blocks);
    while (rows_weighed_ < weighing_.panel.rows.count) spend(work_per_row_);
  }

  /// Does the vector work that `credit` of the unit's has earned. Returns what is left.
  HWY_NOINLINE int64_t spend(int64_t credit) {
    const Stage& stage = weighing_;
    const int64_t earned = credit;
    while (rows_weighed_ < stage.panel.rows.count && credit >= work_per_row_) {
      const int i = rows_weighed_++;
      const int row = stage.panel.rows.first + i;
      if (stage.needs_finish) scorer_->finish_row(*tile_, row, stage.scored, stage.scores[i]);
      softmax_->admit(row, stage.scored, stage.scores[i]);
      softmax_->weigh_row<typename Products::Weights>(row, stage.scored, stage.scores[i],
                                                      stage.weights[i]);
      credit -= work_per_row_;
    }
    if (rows_weighed_ == stage.panel.rows.count) credit = 0;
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
  Stage weighing_;
  int rows_weighed_ = 0;
  int64_t work_per_row_ = 0;

  Lookahead upcoming_;
  /// The bias and mask of the panel that is being scored.
  Lookahead terms_;
};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
