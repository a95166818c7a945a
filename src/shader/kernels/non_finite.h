// A hidden key has a probability of 0, but 0 times a NaN or an infinite value is NaN, and a matrix
// instruction cannot leave a term out. So a tile whose output is not finite is computed again, with
// such values taken out of the product and added only to the rows that see them.
//
// The pins keep this rare path's addresses from being computed early and held in registers.
#pragma once

#include "shader/kernels/softmax.h"
#include "shader/kernels/stage.h"

namespace kernels {

FOVEAL_INLINE bool is_finite(float x) { return fabs(x) < INFINITY; }

/// Whether any thread's output is not finite. Every thread calls it, with a free word of `votes`
/// for each simdgroup.
template <int Count>
FOVEAL_INLINE bool any_non_finite(thread Fragment<Count>& output, Shared votes, Thread t) {
  FOVEAL_PIN(t.lane);
  float zero_or_nan = 0;
  FOVEAL_UNROLL
  for (int n = 0; n < Count * kPerLane; ++n) zero_or_nan = fma(output[n], 0.0F, zero_or_nan);
  const bool found = simd_any(zero_or_nan != 0);
  if (t.lane == 0) store(votes + t.simdgroup * 4, int(found));
  threadgroup_barrier(mem_flags::mem_threadgroup);
  // All lanes have the same answer, and the vote tells the compiler so.
  return simd_any(t.lane < t.count / kLanes && load<int>(votes + t.lane * 4) != 0);
}

/// A bit for each of the block's keys that the lane's row sees. Every lane of a simdgroup calls it.
template <int Count>
FOVEAL_INLINE uint visible_bits(thread Fragment<Count>& scores, int column) {
  uint own = 0;
  FOVEAL_UNROLL
  for (int n = 0; n < Count * kPerLane; ++n) {
    if (scores[n] != -INFINITY) own |= 1U << (n / kPerLane * kSide + n % kPerLane);
  }
  own <<= column;
  // The lanes have different bits, so their sum is their union. Sixteen are exact in a float.
  return uint(row_sum(float(own & 0xFFFF))) | uint(row_sum(float(own >> 16))) << 16;
}

/// Adds the staged values that are not finite to the rows that see them. No positive probability
/// would change them. `channels` are left in the head.
template <class Values, int Keys, int Count>
FOVEAL_INLINE void add_non_finite(thread Fragment<Keys>& scores, thread Fragment<Count>& output,
                                  Shared values, int column, int channels) {
  using Stored = Number<typename Values::Type>;
  FOVEAL_PIN(column);
  const uint visible = visible_bits(scores, column);
  FOVEAL_ROLLED
  for (int key = 0; key < Keys * kSide; ++key) {
    const bool is_visible = (visible >> key & 1) != 0;
    // A channel's offset is the sum of those of its matrix, the lane's columns and the element.
    Shared own = values + Values::offset(key, column);
    FOVEAL_UNROLL
    for (int m = 0; m < Count; ++m) {
      if (!Values::uses(m * kSide, channels)) continue;
      FOVEAL_IN_ORDER();
      FOVEAL_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        const float x =
            Stored::from(load<typename Stored::Bits>(own + Values::offset(0, m * kSide + i)));
        output.x[m][i] += is_visible && !is_finite(x) ? x : 0.0F;
      }
    }
  }
}

/// Replaces the staged values that are not finite by zeros.
template <class Values>
FOVEAL_INLINE void clear_non_finite(Shared values, int keys, Thread t) {
  using Stored = Number<typename Values::Type>;
  FOVEAL_ROLLED
  for (int item = t.index; item < keys * Values::kChannels; item += t.count) {
    Shared value = values + Values::offset(item / Values::kChannels, item % Values::kChannels);
    if (!is_finite(Stored::from(load<typename Stored::Bits>(value)))) store(value, Stored::to(0));
  }
}

}  // namespace kernels
