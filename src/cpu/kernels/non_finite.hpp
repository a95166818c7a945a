// Keeps a NaN or an infinity in a hidden key from the rows that cannot see it.
//
// O += P V multiplies hidden values by a probability of 0, and 0 * NaN is NaN. So is a NaN score
// plus a bias of -inf. Kernels ignore that until a result is not finite, and then redo its tiles
// with `KeyTile::is_careful`: the product reads non-finite values as 0, and only the rows that see
// them get them added. The other rows go through the same arithmetic as with finite padding.
#pragma once

#include "core/masked.hpp"
#include "cpu/kernels/rows.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Whether the sum of some rows is finite, in whole vectors of channels. If so, so is each element.
HWY_INLINE bool has_finite_sum(Matrix x, int rows, int channels) {
  Vec total = zero();
  for (int r = 0; r < rows; ++r) {
    Vec row = get(x[r]);
    for (int c = kLanes; c < channels; c += kLanes) row += get(x[r] + c);
    total += row;
  }
  return hn::AllTrue(Floats(), hn::IsFinite(total));
}

/// Adds the non-finite elements of a tile's values to the `outs` of the `rows` that see them. Their
/// probability is left out, since it would not change them.
HWY_NOINLINE inline void add_non_finite_values(const Problem& p, const Sequence& s,
                                               const KeyTile& tile, int kv_head,
                                               std::span<const Row> rows, Matrix outs) {
  const Rows& cache = values_of(p, tile, kv_head).cache;
  RowOfFloats value;
  for (int j = tile.filled.lo; j < tile.filled.hi; ++j) {
    read_row(cache, tile.slots[j], kv_head, p.dv, value);
    if (has_finite_sum({value}, 1, p.dv)) continue;
    for (int r = 0; r < std::ssize(rows); ++r) {
      const Row& row = rows[r];
      if (!tile.columns_within(row.visible).contains(j)) continue;
      if (!tile.is_extra && is_masked(p, s.index, row.head, row.query, tile.keys[j])) continue;
      for (int c = 0; c < p.dv; c += kLanes) {
        const Vec x = get(value + c);
        put(outs[r] + c, get(outs[r] + c) + hn::IfThenZeroElse(hn::IsFinite(x), x));
      }
    }
  }
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
