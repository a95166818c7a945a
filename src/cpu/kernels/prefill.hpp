// Prefill: many rows against a tile. The tile is converted and laid out once, so that both products
// are plain register-blocked ones whatever the cache's format, and the rows pass over it in panels.
#pragma once

#include "cpu/kernels/attend.hpp"
#include "cpu/kernels/dropout.hpp"
#include "cpu/kernels/matmul.hpp"
#include "cpu/kernels/next_task.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// The products in f32.
class FloatProducts {
 public:
  static constexpr int kPanelRows = 4 * kBlockRows;
  /// Scores come in blocks of this many columns.
  static constexpr int kColumns = kLanes;
  using Probabilities = ProbabilitiesInPlace;

  FloatProducts(const Problem& p, const Task& task, const Scratch& scratch)
      : p_(p), task_(task), scratch_(scratch) {}

  void load_queries(Span rows) const { read_queries(p_, task_, scratch_, rows); }

  void load(const Columns& keys, const Columns& values) const {
    keys.read_transposed(scratch_.staged, scratch_.transposed_keys);
    values.read(values.tile.filled, scratch_.values.from(values.tile.filled.lo));
  }

  /// S = Q K^T.
  template <class Callback>
  void score(Span rows, KeyRange scored, Matrix scores, Callback between_blocks) const {
    multiply({.a = scratch_.queries.from(rows.first),
              .b = scratch_.transposed_keys.from(0, scored.lo),
              .c = scores.from(0, scored.lo),
              .depth = p_.d},
             rows.count, scored.size(), between_blocks);
  }

  [[nodiscard]] Matrix probabilities() const { return scratch_.scores; }

  /// O += P V.
  template <class Callback>
  void accumulate(Span rows, KeyRange columns, Matrix probabilities,
                  Callback between_blocks) const {
    multiply({.a = probabilities.from(0, columns.lo),
              .b = scratch_.values.from(columns.lo),
              .c = scratch_.chunk.outs.from(rows.first),
              .depth = columns.size(),
              .accumulate = true},
             rows.count, p_.dv, between_blocks);
  }

 private:
  const Problem& p_;
  const Task& task_;
  const Scratch& scratch_;
};

/// Queues prefetches of what follows the task's key head `h` of `tile`: its next head, the next
/// tile or the output. Returns the multiplications over which to spread them.
inline int64_t enqueue_after(const Problem& p, const Task& task, const Scratch& scratch,
                             const KeyTile& tile, int h, const KeyTile& next,
                             PrefetchQueue& upcoming) {
  const bool is_last = h + 1 == task.kv_heads.count;
  const KeyTile& later = is_last ? next : tile;
  const int head = task.kv_heads.first + (is_last ? 0 : h + 1);
  upcoming.clear();
  keys_of(p, later, head).enqueue(upcoming);
  values_of(p, later, head).enqueue(upcoming);
  if (later.filled.empty()) {
    enqueue_rows(p.out, p.dv, p, task, std::span(scratch.rows, task.rows()), upcoming);
  }
  // Only the rows that see some of the tile do work on it.
  int64_t scores = 0;
  constexpr int kSampled = 8;
  for (int r = tile.rows.first; r < tile.rows.end(); r += kSampled) {
    KeyRange seen = tile.columns_within(scratch.rows[r].visible);
    if (tile.cells != nullptr) seen = tile.trim(seen, tile.cells[r].shown);
    scores += seen.size() * std::min(kSampled, tile.rows.end() - r);
  }
  // The last prefetch is issued an eighth of the work early, so that it has time to arrive.
  return scores * (p.d + p.dv) * 7 / 8;
}

template <class Products>
class PrefillEngine {
  static_assert(Products::kPanelRows % kPanelRowMultiple == 0);

 public:
  PrefillEngine(const Job& job, const Task& task, const Scratch& scratch)
      : p_(*job.problem),
        schedule_(job.schedule),
        has_maps_(job.maps),
        task_(task),
        scratch_(scratch),
        products_(p_, task, scratch) {}

  void attend(const KeyTile& tile, const KeyTile& next, const Scorer& scorer,
              const OnlineSoftmax& softmax) {
    const int per_head = task_.rows_per_head();
    for (int h = 0; h < task_.kv_heads.count; ++h) {
      const int head = task_.kv_heads.first + h;
      products_.load(keys_of(p_, tile, head), values_of(p_, tile, head));
      const int64_t work = enqueue_after(p_, task_, scratch_, tile, h, next, upcoming_);
      if (ends_task(next)) enqueue_next_task();
      upcoming_.spread_over(work);
      const int end = h * per_head + tile.rows.end();
      for (Span rows = rows_from(tile, h * per_head + tile.rows.first, end); rows.count > 0;
           rows = rows_from(tile, rows.end(), end)) {
        const Panel panel = scorer.panel(tile, rows);
        if (!panel.columns.empty()) attend_to_panel(tile, panel, scorer, softmax);
      }
    }
  }

 private:
  /// The next panel's rows. Those that see nothing of the tile are left out, unless they are too
  /// few to pay for a smaller block of the products.
  static Span rows_from(const KeyTile& tile, int first, int end) {
    if (tile.cells == nullptr) return {first, std::min(Products::kPanelRows, end - first)};
    constexpr int kMostIdleRows = 3;
    const uint64_t filled = tile.cells_at(tile.filled);
    const auto sees_tile = [&](int r) { return (tile.cells[r].shown & filled) != 0; };
    while (first < end && !sees_tile(first)) ++first;
    end = std::min(end, first + Products::kPanelRows);
    int taken = first;
    for (int r = first; r < end && r - taken <= kMostIdleRows; ++r) {
      if (sees_tile(r)) taken = r + 1;
    }
    return {first, taken - first};
  }

  /// Whether no tile follows, going by the last row. A wrong guess under `key_ranges` only wastes
  /// prefetches.
  [[nodiscard]] bool ends_task(const KeyTile& next) const {
    return next.first >= scratch_.rows[task_.rows() - 1].visible.hi;
  }

  void enqueue_next_task() {
    if (schedule_.splits > 1 || schedule_.kv_heads > 1 || p_.lists_keys()) return;
    const Task* next = scratch_.feed->peek();
    if (next == nullptr) return;
    if (!has_maps_) enqueue_first_tile(p_, *next, schedule_.tile_keys, upcoming_);
    enqueue_queries(p_.q, p_.d, p_, *next, ceil_div(Products::kPanelRows, next->members.count),
                    upcoming_);
  }

  void attend_to_panel(const KeyTile& tile, const Panel& panel, const Scorer& scorer,
                       const OnlineSoftmax& softmax) {
    const KeyRange scored = whole_blocks(panel.columns, Products::kColumns);
    soon_.clear();
    scorer.enqueue(tile, panel, soon_);
    load_queries_through(panel.rows);
    // The bias and the mask are needed right after the first product, so they come early in it.
    soon_.spread_over(int64_t{panel.rows.count} * scored.size() * p_.d * 3 / 4);

    // S = Q K^T
    products_.score(panel.rows, scored, scratch_.scores, [&](int work) {
      upcoming_.advance(work);
      soon_.advance(work);
    });
    // S = scale * S, with the options and -inf for hidden keys
    scorer.finish(tile, panel, scored, scratch_.scores);
    // m = max(m, max(S)), P = exp(S - m), l += sum(P)
    softmax.update<typename Products::Probabilities>(panel.rows, scored, scratch_.scores,
                                                     products_.probabilities());
    if (std::is_same_v<Products, FloatProducts> && p_.dropout) {
      drop_weights(p_, task_.sequence,
                   std::span(scratch_.rows + panel.rows.first, panel.rows.count), tile, scored,
                   products_.probabilities());
    }
    // O += P V
    products_.accumulate(panel.rows, panel.columns, products_.probabilities(),
                         [&](int work) { upcoming_.advance(work); });
  }

  /// Queries are read when a panel first needs them, so that memory delivers the next panel's
  /// during its products.
  void load_queries_through(Span rows) {
    const int end = rows.end();
    if (end <= queries_loaded_) return;
    products_.load_queries({queries_loaded_, end - queries_loaded_});
    queries_loaded_ = end;
    const int next = std::min(Products::kPanelRows, task_.rows() - end);
    enqueue_rows(p_.q, p_.d, p_, task_, std::span(scratch_.rows + end, next), soon_);
  }

  const Problem& p_;
  const Schedule& schedule_;
  bool has_maps_;
  const Task& task_;
  const Scratch& scratch_;
  Products products_;
  int queries_loaded_ = 0;
  /// What the next tile or task will read.
  PrefetchQueue upcoming_;
  /// The bias and mask of the current panel, and the queries of the next.
  PrefetchQueue soon_;
};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
