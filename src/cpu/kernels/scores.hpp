// Turns a row's dot products into scores: S = softcap(scale * Q K^T) - ALiBi + bias, and -inf for
// hidden keys.
#pragma once

#include "core/masked.hpp"
#include "cpu/kernels/exponential.hpp"
#include "cpu/kernels/formats.hpp"
#include "cpu/kernels/key_tile.hpp"
#include "cpu/kernels/prefetch.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// ALiBi is measured from the visible key nearest to the query. The distance to that key is the
/// same for the whole row, and would only cost the scores their precision.
inline int alibi_origin(const Sequence& s, const Row& row) {
  return static_cast<int>(
      clamp<int64_t>(s.q_start + row.query, row.visible.lo, row.visible.hi - 1));
}

/// The constants that are left out of all of a row's scores, since only `lse` and a sink feel them:
/// the distance to `alibi_origin`, and without a softcap the term of the keys' bias.
inline double score_offset(const Problem& p, const Sequence& s, const Row& row) {
  const double key_term = p.softcap == 0 ? row.key_term : 0;
  if (!p.alibi) return key_term;
  const auto distance = static_cast<double>(s.q_start + row.query - alibi_origin(s, row));
  return key_term - p.alibi.number(row.head) * std::abs(distance);
}

inline void cap(float* scores, KeyRange vectors, float key_term, float softcap) {
  for (int j = vectors.lo; j < vectors.hi; j += kLanes) {
    put(scores + j, splat(softcap) * tanh((get(scores + j) + splat(key_term)) / splat(softcap)));
  }
}

inline void add_alibi(float* scores, KeyRange seen, const KeyTile& tile, int origin, float slope) {
  for (int j = seen.lo; j < seen.hi; ++j) {
    scores[j] -= slope * static_cast<float>(std::abs(tile.keys[j] - origin));
  }
}

/// `bias` is the row's entry for key 0.
inline void add_bias(float* scores, KeyRange seen, const KeyTile& tile, const std::byte* bias,
                     DType dtype, int64_t stride) {
  if (tile.is_listed) {
    for (int j = seen.lo; j < seen.hi; ++j) {
      scores[j] = biased(scores[j], load_number(bias + tile.keys[j] * stride, dtype));
    }
    return;
  }
  float converted[kMaxTileKeys];
  const std::byte* terms = bias + tile.keys[seen.lo] * stride;
  if (dtype != DType::f32 || stride != sizeof(float)) {
    read_numbers(terms, dtype, stride, seen.size(), converted);
    terms = reinterpret_cast<const std::byte*>(converted);
  }
  int j = seen.lo;
  if (tile.is_careful) {
    for (; j + kLanes <= seen.hi; j += kLanes, terms += sizeof(Vec)) {
      const Vec term = get_as<float>(terms);
      put(scores + j, hn::IfThenElse(term == splat(-kInfinity), term, get(scores + j) + term));
    }
  }
  for (; j + kLanes <= seen.hi; j += kLanes, terms += sizeof(Vec)) {
    put(scores + j, get(scores + j) + get_as<float>(terms));
  }
  for (; j < seen.hi; ++j, terms += sizeof(float))
    scores[j] = biased(scores[j], load<float>(terms));
}

HWY_INLINE Vec masked(Vec scores, const std::byte* flags) {
  const auto hidden = hn::PromoteTo(Ints(), get_as<uint8_t>(flags)) == splat_int(0);
  return hn::IfThenElse(hn::RebindMask(Floats(), hidden), splat(-kInfinity), scores);
}

/// `mask` is the row's entry for key 0.
inline void apply_mask(float* scores, KeyRange seen, const KeyTile& tile, const std::byte* mask,
                       int64_t stride) {
  // A branch on each flag would be mispredicted, so scattered ones are gathered for the vectors.
  std::byte gathered[kMaxTileKeys];
  const bool is_adjacent = stride == 1 && !tile.is_listed;
  for (int j = seen.lo; !is_adjacent && j < seen.hi; ++j) {
    gathered[j] = opaque(mask[tile.keys[j] * stride]);
  }
  const std::byte* flags = is_adjacent ? mask + tile.first : gathered;
  int j = seen.lo;
  for (; j + kLanes <= seen.hi; j += kLanes) put(scores + j, masked(get(scores + j), flags + j));
  for (; j < seen.hi; ++j) {
    if (flags[j] == std::byte{0}) scores[j] = -kInfinity;
  }
}

inline void apply_block_mask(float* scores, KeyRange seen, const KeyTile& tile,
                             const MaskBlocks& mask, int sequence, const Row& row) {
  if (tile.is_listed) {
    for (int j = seen.lo; j < seen.hi; ++j) {
      if (!mask.shows(sequence, row.head, row.query, tile.keys[j])) scores[j] = -kInfinity;
    }
    return;
  }
  const KeyRange vectors = whole_vectors(seen);
  const auto own_bit = splat_int(1) << counting_from(0);
  for (int first = vectors.lo; first < vectors.hi; first += kWordKeys) {
    uint32_t shown = mask.shown_from(sequence, row.head, row.query, tile.first + first);
    if (shown == ~0U) continue;
    for (int j = first; j < std::min(first + kWordKeys, vectors.hi);
         j += kLanes, shown >>= kLanes) {
      const auto is_shown = hn::TestBit(splat_int(static_cast<int>(shown)), own_bit);
      put(scores + j,
          hn::IfThenElse(hn::RebindMask(Floats(), is_shown), get(scores + j), splat(-kInfinity)));
    }
  }
}

inline void apply_tree_mask(const Problem& p, const Sequence& s, const Row& row,
                            const KeyTile& tile, KeyRange seen, float* scores) {
  // Adjacent keys rise, and most lie before the drafts.
  for (int j = seen.hi - 1; j >= seen.lo && (tile.is_listed || tile.keys[j] >= s.q_start); --j) {
    if (is_off_branch(p, s, row.query, tile.keys[j])) scores[j] = -kInfinity;
  }
}

/// Which of the bias and the mask may change some scores.
struct NeededTerms {
  bool bias = true;
  bool mask = true;
};

/// Applies the softcap, ALiBi, the bias and the mask to the columns that the row sees.
inline void adjust_scores(const Problem& p, const Sequence& s, const Row& row, const KeyTile& tile,
                          KeyRange seen, float* scores, NeededTerms needs = {}) {
  if (p.softcap != 0) cap(scores, whole_vectors(seen), row.key_term, p.softcap);
  if (p.alibi) add_alibi(scores, seen, tile, alibi_origin(s, row), p.alibi.number(row.head));
  if (p.bias && needs.bias) {
    add_bias(scores, seen, tile, p.bias.at(s.index, row.head, row.query, 0), p.bias.dtype,
             p.bias.strides[3]);
  }
  if (p.mask && needs.mask && !tile.is_extra) {
    apply_mask(scores, seen, tile, p.mask.at(s.index, row.head, row.query, 0), p.mask.strides[3]);
  }
  if (p.block_mask && needs.mask && !tile.is_extra) {
    apply_block_mask(scores, seen, tile, p.block_mask, s.index, row);
  }
  if (p.tree_mask && !tile.is_extra) apply_tree_mask(p, s, row, tile, seen, scores);
}

/// Hides the columns of `scored`, which are whole vectors, that are outside `seen`.
HWY_INLINE void hide_outside(float* scores, KeyRange scored, KeyRange seen) {
  const auto hide = [&](int j, auto hidden) {
    put(scores + j,
        hn::IfThenElse(hn::RebindMask(Floats(), hidden), splat(-kInfinity), get(scores + j)));
  };
  if (seen.empty()) seen = {scored.lo, scored.lo};
  for (int j = scored.lo; j < seen.lo; j += kLanes) hide(j, counting_from(j) < splat_int(seen.lo));
  for (int j = seen.hi & -kLanes; j < scored.hi; j += kLanes) {
    hide(j, counting_from(j) > splat_int(seen.hi - 1));
  }
}

/// Some rows of a task against some columns of a tile.
struct Panel {
  Span rows;
  /// Those that any of the rows sees.
  KeyRange columns;
  /// Whether each row's range holds them all.
  bool is_uniform = false;
};

/// Turns the dot products of a task's rows into scores.
class Scorer {
 public:
  Scorer(const Problem& p, const Task& task, const Row* rows)
      : p_(p),
        task_(task),
        rows_(rows),
        is_general_(p.has_general_scores()),
        has_plain_bias_(p.bias && p.bias.dtype == DType::f32 &&
                        p.bias.strides[3] == sizeof(float) && p.softcap == 0 && !p.alibi &&
                        !p.mask && !p.block_mask && !p.tree_mask && !p.indices),
        has_plain_mask_(p.mask && p.mask.strides[3] == 1 && p.softcap == 0 && !p.alibi && !p.bias &&
                        !p.tree_mask) {
    // The exponential multiplies its argument anyway, so it applies a moderate scale for free.
    const bool can_wait = !is_general_ && p.scale > 0x1p-20F && p.scale < 0x1p20F;
    (can_wait ? deferred_scale_ : factor_) = p.scale;
    seen_by_all_ = rows[0].visible;
    for (int r = 0; r < task.rows_per_head(); r += task.members.count) {
      seen_by_all_ = overlap(seen_by_all_, rows[r].visible);
    }
  }

  /// The factor that `finish` leaves for the softmax to apply.
  [[nodiscard]] float deferred_scale() const { return deferred_scale_; }

  [[nodiscard]] Panel panel(const KeyTile& tile, Span rows) const {
    Panel panel{rows, tile.filled, tile.columns_within(seen_by_all_).size() == tile.filled.size()};
    if (!panel.is_uniform) {
      KeyRange visible;
      for (int r = rows.first; r < rows.end(); ++r) visible = hull(visible, rows_[r].visible);
      panel.columns = tile.columns_within(visible);
    }
    if (tile.cells != nullptr) {
      uint64_t shown = 0;
      for (int r = rows.first; r < rows.end(); ++r) shown |= tile.cells[r].shown;
      panel.columns = tile.trim(panel.columns, shown);
    }
    return panel;
  }

  /// Whether `finish_row` has anything to do. `scored` is whole vectors around the panel's columns.
  [[nodiscard]] bool changes(const Panel& panel, KeyRange scored) const {
    return is_general_ || factor_ != 1 || !panel.is_uniform ||
           panel.columns.size() != scored.size();
  }

  HWY_INLINE void finish_row(const KeyTile& tile, int r, KeyRange scored, float* scores) const {
    const Row& row = rows_[r];
    const KeyRange seen = overlap(tile.columns_within(row.visible), scored);
    const NeededTerms needs = needed_terms(tile, r, seen);
    if (has_plain_bias_ && needs.bias && !tile.is_careful && seen.size() == scored.size()) {
      const std::byte* bias = p_.bias.at(task_.sequence.index, row.head, row.query, tile.first);
      const Vec factor = splat(factor_);
      for (int64_t j = scored.lo; j < scored.hi; j += kLanes) {
        put(scores + j, get(scores + j) * factor + get_as<float>(bias + j * sizeof(float)));
      }
      return;
    }
    if (has_plain_mask_ && needs.mask && !tile.is_listed && seen.size() == scored.size()) {
      const std::byte* flags = p_.mask.at(task_.sequence.index, row.head, row.query, tile.first);
      const Vec factor = splat(factor_);
      for (int j = scored.lo; j < scored.hi; j += kLanes) {
        put(scores + j, masked(get(scores + j) * factor, flags + j));
      }
      return;
    }
    if (factor_ != 1) scale_floats(scores + scored.lo, scored.size(), factor_);
    if (is_general_ && !seen.empty())
      adjust_scores(p_, task_.sequence, row, tile, seen, scores, needs);
    hide_outside(scores, scored, seen);
  }

  /// `scores` is [row of the panel][column].
  void finish(const KeyTile& tile, const Panel& panel, KeyRange scored, Matrix scores) const {
    if (!changes(panel, scored)) return;
    for (int i = 0; i < panel.rows.count; ++i)
      finish_row(tile, panel.rows.first + i, scored, scores[i]);
  }

  /// Queues prefetches of the bias and the mask that `finish` will read for a panel.
  void enqueue(const KeyTile& tile, const Panel& panel, PrefetchQueue& queue) const {
    for (const View<4>* term : {&p_.bias, &p_.mask}) {
      const int64_t stride = term->strides[3];
      if (!*term || tile.is_listed || stride != stride_bytes(term->dtype)) continue;
      for (int r = panel.rows.first; r < panel.rows.end(); ++r) {
        const NeededTerms needs = needed_terms(tile, r, panel.columns);
        if (!(term == &p_.bias ? needs.bias : needs.mask)) continue;
        const Row& row = rows_[r];
        queue.add(term->at(task_.sequence.index, row.head, row.query, tile.keys[panel.columns.lo]),
                  panel.columns.size() * stride_bytes(term->dtype));
      }
    }
  }

 private:
  HWY_INLINE static NeededTerms needed_terms(const KeyTile& tile, int r, KeyRange columns) {
    if (tile.cells == nullptr) return {};
    const uint64_t cells = tile.cells_at(columns);
    return {(cells & ~tile.cells[r].full_in_bias) != 0, (cells & ~tile.cells[r].full_in_mask) != 0};
  }

  const Problem& p_;
  const Task& task_;
  const Row* rows_;
  bool is_general_;
  /// Whether the only option is an f32 bias whose entries for a row are adjacent.
  bool has_plain_bias_;
  /// The same for a mask.
  bool has_plain_mask_;
  float deferred_scale_ = 1;
  float factor_ = 1;
  KeyRange seen_by_all_;
};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
