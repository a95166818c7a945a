// Online softmax over a warp's 16 rows, one block of keys at a time.
#pragma once

#include "cuda/ptx/fragment.cuh"
#include "cuda/softmax/row_stats.cuh"

namespace foveal::cuda {

/// An offset to the exponent that is beyond this has a rounding error that is no longer small.
inline constexpr float kLargeOffset = 1024;

/// Two chains a row hide the latency of each step.
template <int Keys, class Combine>
FOVEAL_DEVICE float reduce_row(const Fragment<Keys>& x, int row, Combine combine) {
  float chains[2] = {x(row, 0), x(row, 1)};
  FOVEAL_UNROLL
  for (int n = 2; n < Fragment<Keys>::kPerRow; ++n) {
    chains[n % 2] = combine(chains[n % 2], x(row, n));
  }
  return combine(chains[0], chains[1]);
}

template <int Keys>
FOVEAL_DEVICE float lane_max(const Fragment<Keys>& x, int row) {
  return reduce_row(x, row, [](float a, float b) { return fmaxf(a, b); });
}

/// Over the whole row.
template <int Keys>
FOVEAL_DEVICE float row_max(const Fragment<Keys>& x, int row) {
  return quad_max(lane_max(x, row));
}

/// Over this lane's columns.
template <int Keys>
FOVEAL_DEVICE float row_sum(const Fragment<Keys>& x, int row) {
  return reduce_row(x, row, [](float a, float b) { return a + b; });
}

/// Weights are taken relative to a reference point, which starts at the maximum of a row's first
/// block. Later blocks take no maximum: only if a block's weights come out too large does the
/// reference move, and the block is weighed again. Each row decides for itself, so its bits do not
/// depend on its neighbours.
class OnlineSoftmax {
 public:
  /// A score is `unit` times the numbers that `update` gets. `unit` is positive.
  FOVEAL_DEVICE explicit OnlineSoftmax(float unit) : units_{unit, unit} {}
  FOVEAL_DEVICE explicit OnlineSoftmax(const float (&units)[2]) : units_{units[0], units[1]} {}

  /// Turns a block's scores into unnormalized weights, and keeps the output of the earlier blocks
  /// at the same reference point.
  template <int Keys, class Probs, class Output>
  FOVEAL_DEVICE void update(Fragment<Keys>& scores, Probs& probs, Output& output) {
    uint32_t rows_to_move = unsettled_rows_;
    bool any_moves = __any_sync(kWholeWarp, rows_to_move != 0);
    float sums[2];
    do {
      if (any_moves) move_reference(scores, output, rows_to_move);
      Fragment<Keys> powers;
      powers.for_each([&](int row, int n, float& x) {
        x = fast_exp2(fmaf(scores(row, n), to_log2(row), -offset_[row]));
      });
      probs.assign(powers);
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row) sums[row] = row_sum(powers, row);
      rows_to_move = (sums[0] > kLargestSum ? 1 : 0) | (sums[1] > kLargestSum ? 2 : 0);
      any_moves = __any_sync(kWholeWarp, sums[0] > kLargestSum || sums[1] > kLargestSum);
    } while (any_moves);
    sum_[0] += sums[0];
    sum_[1] += sums[1];
  }

  FOVEAL_DEVICE RowStats stats(int row) const {
    return {__fmul_rn(reference_[row], units_[row]), quad_sum(sum_[row])};
  }

 private:
  /// Of one lane's weights in a block. It is far below f16's range, and far above their number.
  static constexpr float kLargestSum = 2048;
  /// A row whose reference rose by more than this, in powers of two, is expected to rise again.
  static constexpr float kLeap = 5;

  FOVEAL_DEVICE float to_log2(int row) const { return units_[row] * kLog2E; }

  /// Raises the reference to the block's maximum in the rows that any lane has a bit for.
  template <int Keys, class Output>
  FOVEAL_DEVICE void move_reference(Fragment<Keys>& scores, Output& output, uint32_t rows) {
    rows = quad_or(rows);
    float correction[2];
    float excess[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const bool moves = (rows & 1U << row) != 0;
      const float top = row_max(scores, row);
      const float before = reference_[row];
      reference_[row] = moves ? fmaxf(before, top) : before;
      const bool had_weight = before != -kInfinity && reference_[row] != before;
      const float rise = had_weight ? (reference_[row] - before) * to_log2(row) : 0;
      correction[row] = had_weight ? fast_exp2(-rise) : 1;
      sum_[row] = __fmul_rn(sum_[row], correction[row]);

      // A large reference is subtracted exactly, here, so its row comes back for every block.
      const float offset = reference_[row] * to_log2(row);
      const bool is_moderate = fabsf(offset) <= kLargeOffset;
      offset_[row] = is_moderate ? offset : 0;
      excess[row] = moves && !is_moderate && reference_[row] != -kInfinity ? reference_[row] : 0;
      if (moves) unsettled_rows_ &= ~(1U << row);
      if (!is_moderate || rise > kLeap) unsettled_rows_ |= 1U << row;
    }
    if (__any_sync(kWholeWarp, correction[0] != 1 || correction[1] != 1)) {
      output.scale_rows(correction);
    }
    if (__any_sync(kWholeWarp, excess[0] != 0 || excess[1] != 0)) {
      scores.for_each([&](int row, int, float& x) { x -= excess[row]; });
    }
  }

  float units_[2];
  float reference_[2] = {-kInfinity, -kInfinity};
  float offset_[2] = {};
  float sum_[2] = {};  ///< Of this lane's columns.
  /// A bit for each row that takes the next block's maximum before it is weighed.
  uint32_t unsettled_rows_ = 3;
};

/// Stands in for an output that is not in the warp's registers.
struct Corrections {
  float2 factors{1, 1};

  FOVEAL_DEVICE void scale_rows(const float (&by)[2]) {
    factors = {factors.x * by[0], factors.y * by[1]};
  }
};

}  // namespace foveal::cuda
