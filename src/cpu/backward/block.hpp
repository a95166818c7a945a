// A block of rows, laid out for the products, and the terms that its softmax needs.
#pragma once

#include <utility>

#include "cpu/backward/job.hpp"
#include "cpu/kernels/matmul.hpp"
#include "cpu/kernels/rows.hpp"
#include "cpu/kernels/scores.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// The rows of a task with one key head, which `list_rows` has put in the scratch.
class RowBlock {
 public:
  /// Its rows see none but `keys`.
  RowBlock(const backward::Job& job, const Task& task, const backward::Scratch& scratch,
           KeyRange keys)
      : job_(job),
        p_(*job.problem),
        task_(task),
        scratch_(scratch),
        keys_(keys),
        scorer_(p_, task, scratch.rows) {
    read_rows(p_.q, p_.d, scratch.queries);
    read_rows(p_.d_out, p_.dv, scratch.d_outs);
  }

  [[nodiscard]] const Scorer& scorer() const { return scorer_; }
  [[nodiscard]] backward::RowTerms& terms(int r) const {
    return job_.terms_of(task_.sequence, scratch_.rows[r].query, scratch_.rows[r].head);
  }

  /// Whether a block mask hides a tile from all of some rows.
  [[nodiscard]] bool is_hidden_by_blocks(const KeyTile& tile, Span rows) const {
    const MaskBlocks& mask = p_.block_mask;
    if (!mask) return false;
    const int sequence = task_.sequence.index;
    const std::byte* known = nullptr;
    for (const Row& row : std::span(scratch_.rows + rows.first, rows.count)) {
      const std::byte* blocks = mask.row_of(sequence, row.head, row.query);
      if (std::exchange(known, blocks) == blocks) continue;
      if (mask.cover(sequence, row.head, row.query, row.query, tile.first + tile.filled.lo,
                     tile.first + tile.filled.hi - 1) != Cover::hidden) {
        return false;
      }
    }
    return true;
  }

  /// Calls `visit(panel)` on each panel that sees some of the tile.
  template <class Visit>
  HWY_INLINE void for_each_panel(const KeyTile& tile, Visit visit) const {
    for (int first = 0; first < task_.rows(); first += backward::kPanelRows) {
      const Span rows{first, std::min(backward::kPanelRows, task_.rows() - first)};
      const Panel panel = scorer_.panel(tile, rows);
      if (!panel.columns.empty() && !is_hidden_by_blocks(tile, rows)) visit(panel);
    }
  }

  /// The dot products Q K^T, into the scratch's scores.
  template <class Callback>
  void multiply_by_keys(Span rows, KeyRange scored, Callback between_blocks) const {
    multiply({.a = scratch_.queries.from(rows.first),
              .b = scratch_.transposed_keys.from(0, scored.lo),
              .c = scratch_.scores.from(0, scored.lo),
              .depth = p_.d},
             rows.count, scored.size(), between_blocks);
  }

  /// Q^T and dO^T meet zeros for the keys that a row does not see, and so have to be finite.
  void transpose_rows() const {
    transpose_finite(scratch_.queries, p_.d, scratch_.transposed_queries);
    transpose_finite(scratch_.d_outs, p_.dv, scratch_.transposed_d_outs);
  }

  void find_terms() const {
    Softmax sums[kMostRows];
    bool has_coarse_rows = false;
    for (int r = 0; r < task_.rows(); ++r) {
      sums[r].is_wanted = is_coarse_lse(lse_of(scratch_.rows[r]), p_.q.dtype);
      has_coarse_rows = has_coarse_rows || sums[r].is_wanted;
    }
    if (has_coarse_rows) sum_again(sums);
    read_deltas();
    for (int r = 0; r < task_.rows(); ++r) normalize(scratch_.rows[r], sums[r], terms(r));
  }

 private:
  struct Softmax {
    bool is_wanted = false;
    float max = -kInfinity;
    double sum = 0;
  };
  static constexpr int kMostRows = backward::kMostPanels * backward::kPanelRows;

  [[nodiscard]] Slot slot_of(const Row& row) const {
    return query_slot(p_, task_.sequence, row.query);
  }
  [[nodiscard]] float lse_of(const Row& row) const {
    const Slot slot = slot_of(row);
    return p_.lse.number(slot.outer, slot.token, row.head);
  }

  void read_rows(const Rows& array, int channels, Matrix to) const {
    const auto row_at = [&](int r) { return row_of(array, p_, task_, scratch_.rows[r]); };
    if (is_plain(array, channels)) {
      return read_plain_rows(array.dtype, row_at, task_.rows(), channels, to);
    }
    for (int r = 0; r < task_.rows(); ++r) {
      read_row(array, slot_of(scratch_.rows[r]), scratch_.rows[r].head, channels, to[r]);
    }
  }

  void transpose_finite(Matrix from, int channels, backward::Stack to) const {
    for (int r = 0; r < task_.rows(); r += kLanes) {
      const Matrix columns = to[r / backward::kPanelRows].from(0, r % backward::kPanelRows);
      transpose(from.from(r), channels, columns);
      for (int c = 0; c < channels; ++c) clear_non_finite(columns[c], kLanes);
    }
  }

  /// delta = dO . O - dlse.
  void read_deltas() const {
    RowOfFloats out;
    for (int r = 0; r < task_.rows(); ++r) {
      if (r + kRowsAhead < task_.rows() && p_.out.has_adjacent_channels()) {
        prefetch(row_of(p_.out, p_, task_, scratch_.rows[r + kRowsAhead]),
                 row_bytes(p_.out.dtype, p_.dv));
      }
      const int head = scratch_.rows[r].head;
      const Slot slot = slot_of(scratch_.rows[r]);
      read_row(p_.out, slot, head, p_.dv, out);
      Vec dot = zero();
      for (int c = 0; c < p_.dv; c += kLanes) {
        dot = hn::MulAdd(get(out + c), get(scratch_.d_outs[r] + c), dot);
      }
      const float d_lse = p_.d_lse ? p_.d_lse.number(slot.outer, slot.token, head) : 0;
      terms(r).delta = sum_of(dot) - d_lse;
    }
  }

  /// The row max and row sum of the rows that want them, from their scores.
  HWY_NOINLINE void sum_again(Softmax* sums) const {
    KeyTile tile;
    tile.is_careful = true;
    for (int first = keys_.lo & -kTileKeys; first < keys_.hi; first += kTileKeys) {
      tile.locate(p_, task_, keys_, first, kTileKeys);
      keys_of(p_, tile, task_.kv_heads.first)
          .read_transposed(scratch_.staged, scratch_.transposed_keys);
      for_each_panel(tile, [&](const Panel& panel) { sum_panel(tile, panel, sums); });
    }
  }

  void sum_panel(const KeyTile& tile, const Panel& panel, Softmax* sums) const {
    const std::span rows(sums + panel.rows.first, panel.rows.count);
    if (std::ranges::none_of(rows, &Softmax::is_wanted)) return;
    const KeyRange scored = whole_vectors(panel.columns);
    multiply_by_keys(panel.rows, scored, [](int /*work*/) {});
    scorer_.finish(tile, panel, scored, scratch_.scores);
    const float scale = scorer_.deferred_scale();
    for (int i = 0; i < panel.rows.count; ++i) {
      const float* scores = scratch_.scores[i];
      Softmax& row = rows[i];
      if (!row.is_wanted) continue;
      const float max =
          std::max(row.max, *std::max_element(scores + scored.lo, scores + scored.hi));
      if (max == -kInfinity) continue;
      Vec sum = zero();
      for (int j = scored.lo; j < scored.hi; j += kLanes) {
        sum += exp((get(scores + j) - splat(max)) * splat(scale));
      }
      row.sum = row.sum * std::exp((double{row.max} - max) * scale) + sum_of(sum);
      row.max = max;
    }
  }

  void normalize(const Row& row, const Softmax& own, backward::RowTerms& terms) const {
    const double scale = scorer_.deferred_scale();
    const double offset = score_offset(p_, task_.sequence, row);
    const double sink = p_.sinks ? p_.sinks.number(row.head) : -kInfinity;
    const double lse = lse_of(row);
    terms.max = static_cast<float>((lse - offset) / scale);
    double log_sum = lse - offset - terms.max * scale;
    double log_sink = sink - lse;
    if (own.sum > 0) {
      const double own_max = own.max * scale + offset;
      const double above = sink - own_max;
      const double top = std::max(above, 0.0);
      const double own_log_sum = top + std::log(own.sum * std::exp(-top) + std::exp(above - top));
      if (!has_further_keys(lse, own_max + own_log_sum)) {
        terms.max = own.max;
        log_sum = own_log_sum;
        log_sink = above - log_sum;
      }
    }
    // The transposes hide a NaN in dO from dV, so the probabilities have to carry it.
    terms.log_sum = std::isfinite(terms.delta) ? static_cast<float>(log_sum) : NAN;
    terms.d_sink = sink == -kInfinity ? 0 : static_cast<float>(-std::exp(log_sink) * terms.delta);
  }

  const backward::Job& job_;
  const BackwardProblem& p_;
  const Task& task_;
  const backward::Scratch& scratch_;
  KeyRange keys_;
  Scorer scorer_;
};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
