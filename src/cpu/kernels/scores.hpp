// From a row's scaled dot products with a tile to its scores.
#pragma once

#include "cpu/kernels/formats.hpp"
#include "cpu/kernels/key_tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// ALiBi is measured from the visible key nearest to the query. The distance to that key is the
/// same for the whole row, and would only cost the scores their precision.
inline int alibi_origin(const Sequence& s, const Row& row) {
  return static_cast<int>(
      clamp<int64_t>(s.q_start + row.query, row.visible.lo, row.visible.hi - 1));
}

/// What the row's scores lack because of `alibi_origin`.
inline double score_offset(const Problem& p, const Sequence& s, const Row& row) {
  if (!p.alibi) return 0;
  const auto distance = static_cast<double>(s.q_start + row.query - alibi_origin(s, row));
  return -p.alibi.number(row.head) * std::abs(distance);
}

inline void cap(float* scores, KeyRange vectors, float softcap) {
  for (int j = vectors.lo; j < vectors.hi; j += kLanes) {
    put(scores + j, splat(softcap) * tanh(get(scores + j) / splat(softcap)));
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
      scores[j] += load_number(bias + tile.keys[j] * stride, dtype);
    }
    return;
  }
  float terms[kMaxTileKeys];
  read_numbers(bias + tile.keys[seen.lo] * stride, dtype, stride, seen.size(), terms);
  for (int j = seen.lo; j < seen.hi; ++j) scores[j] += terms[j - seen.lo];
}

/// `mask` is the row's entry for key 0.
inline void apply_mask(float* scores, KeyRange seen, const KeyTile& tile, const std::byte* mask,
                       int64_t stride) {
  int j = seen.lo;
  for (; stride == 1 && !tile.is_listed && j + kLanes <= seen.hi; j += kLanes) {
    const IntVec flags = hn::PromoteTo(Ints(), get_as<uint8_t>(mask + tile.first + j));
    const auto hidden = hn::RebindMask(Floats(), flags == splat_int(0));
    put(scores + j, hn::IfThenElse(hidden, splat(-kInfinity), get(scores + j)));
  }
  for (; j < seen.hi; ++j) {
    if (mask[tile.keys[j] * stride] == std::byte{0}) scores[j] = -kInfinity;
  }
}

/// Steps 2 to 4 of the function, on the columns that the row sees.
inline void adjust_scores(const Problem& p, const Sequence& s, const Row& row, const KeyTile& tile,
                          KeyRange seen, float* scores) {
  if (p.softcap != 0) cap(scores, whole_vectors(seen), p.softcap);
  if (p.alibi) add_alibi(scores, seen, tile, alibi_origin(s, row), p.alibi.number(row.head));
  if (p.bias) {
    add_bias(scores, seen, tile, p.bias.at(s.index, row.head, row.query, 0), p.bias.dtype,
             p.bias.strides[3]);
  }
  if (p.mask) {
    apply_mask(scores, seen, tile, p.mask.at(s.index, row.head, row.query, 0), p.mask.strides[3]);
  }
}

/// Hides the columns that share a vector with `seen` but are outside it.
HWY_INLINE void hide_edges(float* scores, KeyRange seen) {
  const KeyRange vectors = whole_vectors(seen);
  if (vectors.lo != seen.lo) {
    float* edge = scores + vectors.lo;
    const auto before = hn::RebindMask(Floats(), counting_from(vectors.lo) < splat_int(seen.lo));
    put(edge, hn::IfThenElse(before, splat(-kInfinity), get(edge)));
  }
  if (vectors.hi != seen.hi) {
    const int j = vectors.hi - kLanes;
    const auto inside = hn::RebindMask(Floats(), counting_from(j) < splat_int(seen.hi));
    put(scores + j, hn::IfThenElse(inside, get(scores + j), splat(-kInfinity)));
  }
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
