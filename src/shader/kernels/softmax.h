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
};

/// A softmax denominator, `total * exp(top)`. One number would lose `total` under a huge `top`.
struct Weight {
  float top;
  float total;
};

/// `exp(score - top)`, also where both are -inf.
FOVEAL_INLINE float relative(float score, float top) {
  return score == top ? 1.0F : exp2((score - top) * kLog2E);
}

/// Two weights as one, and what each side's unnormalized output is multiplied by.
struct Join {
  Weight weight;
  float first;
  float second;

  FOVEAL_INLINE Join(Weight a, Weight b) {
    weight.top = fmax(a.top, b.top);
    first = relative(a.top, weight.top);
    second = relative(b.top, weight.top);
    weight.total = fma(a.total, first, b.total * second);
  }
};

/// What turns a row's unnormalized output into the result.
struct Normalizer {
  float factor;
  float lse;
  float keys_share;  ///< Of the weight. The sink has the rest.

  FOVEAL_INLINE Normalizer(Weight keys, float sink) {
    const Join all(keys, {sink, sink == -INFINITY ? 0.0F : 1.0F});
    factor = all.weight.total == 0 ? 0.0F : all.first / all.weight.total;
    lse = fma(log2(all.weight.total), kLn2, all.weight.top);
    keys_share = keys.total * factor;
  }
};

/// Weights are relative to a reference, which follows the row's maximum only once that has run well
/// ahead. So the output is seldom rescaled. Each row decides for itself, which keeps its bits
/// independent of its neighbours.
struct Softmax {
  /// Weights stay below e^5, far inside f16's range.
  FOVEAL_CONSTANT float kLeeway = 5;

  float reference = -INFINITY;
  float sum = 0;  ///< Of this lane's columns.

  /// Turns a block's scores into weights, and keeps the output at the same reference.
  template <int Keys, int Channels>
  FOVEAL_INLINE void weigh(thread Fragment<Keys>& scores, thread Fragment<Channels>& output) {
    float top = -INFINITY;
    FOVEAL_UNROLL
    for (int n = 0; n < Keys * kPerLane; ++n) top = fmax(top, scores[n]);
    if (simd_any(top > reference + kLeeway)) {
      top = row_max(top);
      const float before = reference;
      if (top > reference + kLeeway) reference = top;
      const float correction = relative(before, reference);
      sum *= correction;
      FOVEAL_UNROLL
      for (int n = 0; n < Channels * kPerLane; ++n) output[n] *= correction;
    }
    const float origin = reference == -INFINITY ? 0.0F : reference;
    float block_sum = 0;
    FOVEAL_UNROLL
    for (int n = 0; n < Keys * kPerLane; ++n) {
      // The difference comes first: the lowest float times log2(e) would be -inf.
      scores[n] = exp2((scores[n] - origin) * kLog2E);
      block_sum += scores[n];
    }
    sum += block_sum;
    // Or the sum is put off, and the scores keep their registers until then.
    FOVEAL_PIN(sum);
  }

  FOVEAL_INLINE Weight weight() const { return {reference, row_sum(sum)}; }
};

}  // namespace kernels
