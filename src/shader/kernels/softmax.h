// The online softmax of a lane's row, and how results over disjoint keys join.
#pragma once

#include "shader/kernels/tile.h"

namespace kernels {

FOVEAL_CONSTANT float kLog2E = 1.4426950408889634F;
FOVEAL_CONSTANT float kLn2 = 0.6931471805599453F;

/// A lane's share of one row: `kPerLane` adjacent columns of each of `Count` matrices.
template <int Count>
struct Fragment {
  float x[Count][kPerLane];

  FOVEAL_INLINE thread float& operator[](int n) { return x[n / kPerLane][n % kPerLane]; }

  FOVEAL_INLINE void multiply_by(float factor) {
    FOVEAL_UNROLL
    for (int n = 0; n < Count * kPerLane; ++n) x[n / kPerLane][n % kPerLane] *= factor;
  }
};

/// A row's maximum m and its sum l of exp(score - m). The softmax's denominator is l * exp(m),
/// which as one log-sum-exp would lose l under a huge m. Any number near the scores may serve as m.
struct RowStats {
  float max;
  float sum;
};

/// `exp(score - max)`, also where both are -inf.
FOVEAL_INLINE float relative_exp(float score, float max) {
  return score == max ? 1.0F : exp2((score - max) * kLog2E);
}

/// What turns a row's unnormalized output into the result.
struct Normalizer {
  float factor;
  float lse;
  float keys_share;  ///< Of the probability. The sink has the rest.

  FOVEAL_INLINE Normalizer(RowStats keys, float sink) {
    const float max = fmax(keys.max, sink);
    const float rescale = relative_exp(keys.max, max);
    const float sum = fma(keys.sum, rescale, sink == -INFINITY ? 0.0F : relative_exp(sink, max));
    factor = sum == 0 ? 0.0F : rescale / sum;
    lse = fma(log2(sum), kLn2, max);
    keys_share = keys.sum * factor;
  }
};

/// The online softmax with lazy rescaling. Probabilities are relative to a reference m, which
/// follows the row's maximum only once that has run well ahead, so the output is seldom rescaled.
/// Each row decides for itself, which keeps its bits independent of its neighbours.
///
/// `InF16` says that the probabilities will be rounded to f16, where those far below a dominant
/// key's would underflow, although thousands of them add up. So they are scaled to the top of f16's
/// range, and the reference also goes down again for a block whose scores are all far below it.
template <bool InF16>
struct OnlineSoftmax {
  /// In nats. The reference stays until a block's maximum is this far above or below it.
  FOVEAL_CONSTANT float kMostAbove = 5;
  FOVEAL_CONSTANT float kMostBelow = 6;
  /// A block this far below the row's log-sum-exp cannot show in an f16 result. The reference does
  /// not follow it, which keeps l and O within f32's range.
  FOVEAL_CONSTANT float kNegligible = 40;
  /// The scale's exponent. 2^8 * e^5 is still below f16's 65,504.
  FOVEAL_CONSTANT float kLog2Scale = InF16 ? 8 : 0;

  float reference = -INFINITY;
  float sum = 0;  ///< Of this lane's columns.

  /// P = exp(S - m) in place, and l += sum(P). Where m moves, l and O are rescaled with it.
  template <int Keys, int Channels>
  FOVEAL_INLINE void update(thread Fragment<Keys>& scores, thread Fragment<Channels>& output) {
    float block_max = -INFINITY;
    FOVEAL_UNROLL
    for (int n = 0; n < Keys * kPerLane; ++n) block_max = fmax(block_max, scores[n]);
    // A row can only be far if one of its lanes is, and a vote is cheaper than the row's maximum.
    if (simd_any(is_far(block_max))) {
      block_max = row_max(block_max);
      const float before = reference;
      const float log_sum = InF16 ? (log2(row_sum(sum)) - kLog2Scale) * kLn2 : 0.0F;
      const bool is_negligible = reference - block_max > fmax(kNegligible - log_sum, 0.0F);
      if (is_far(block_max) && !is_negligible) reference = block_max;
      const float rescale = relative_exp(before, reference);
      sum *= rescale;
      output.multiply_by(rescale);
    }
    const float origin = reference == -INFINITY ? 0.0F : reference;
    float block_sum = 0;
    FOVEAL_UNROLL
    for (int n = 0; n < Keys * kPerLane; ++n) {
      // The difference comes first: the lowest float times log2(e) would be -inf.
      const float gap = scores[n] - origin;
      scores[n] = exp2(InF16 ? fma(gap, kLog2E, kLog2Scale) : gap * kLog2E);
      block_sum += scores[n];
    }
    sum += block_sum;
    // Without this the compiler puts the sum off, and keeps every score in a register until then.
    FOVEAL_PIN(sum);
  }

  /// Takes the probabilities' scale out of the output, and returns the whole row's statistics.
  template <int Channels>
  FOVEAL_INLINE RowStats finish(thread Fragment<Channels>& output) const {
    const float unscale = 1.0F / float(1 << int(kLog2Scale));
    if (InF16) output.multiply_by(unscale);
    return {reference, row_sum(sum) * unscale};
  }

 private:
  FOVEAL_INLINE bool is_far(float block_max) const {
    const float lead = block_max - reference;
    return lead > kMostAbove || (InF16 && lead < -kMostBelow && lead > -kNegligible);
  }
};

}  // namespace kernels
