// Online softmax over a warp's 16 rows, one block of keys at a time, with a lazy row max.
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

/// Over the whole row.
template <int Keys>
FOVEAL_DEVICE float row_max(const Fragment<Keys>& x, int row) {
  return quad_max(reduce_row(x, row, [](float a, float b) { return fmaxf(a, b); }));
}

/// Over this lane's columns.
template <int Keys>
FOVEAL_DEVICE float lane_sum(const Fragment<Keys>& x, int row) {
  return reduce_row(x, row, [](float a, float b) { return a + b; });
}

/// How far P may stray from 1.
enum class ProbRange {
  /// It is rounded to f16 for the product with V.
  f16,
  /// Up to 2^11, which keeps the exponential at f32's accuracy and O within range for any V.
  moderate,
  /// Up to 2^56, so that m all but never moves. O can then overflow where V is beyond 2^47, and the
  /// kernel has to recompute such rows.
  wide,
};

template <class T>
inline constexpr ProbRange kProbRange =
    std::is_same_v<T, Half> ? ProbRange::f16 : ProbRange::moderate;

/// P = exp(S - m), where any m gives the same result as long as P fits its type. So m starts at the
/// maximum of a row's first block, and later blocks take no maximum: the row sums, which are needed
/// anyway, show whether P came out too large. Only then does m move, and the block is redone.
///
/// In f16, P can also come out too small, as behind an attention sink. There m moves down as well,
/// which scales up the f32 output so far.
///
/// Each row decides for itself, so its bits do not depend on its neighbours.
class OnlineSoftmax {
 public:
  /// A score is `unit` times the numbers that `update` gets. `unit` is positive.
  FOVEAL_DEVICE OnlineSoftmax(float unit, ProbRange range) : OnlineSoftmax({unit, unit}, range) {}
  FOVEAL_DEVICE OnlineSoftmax(const float (&units)[2], ProbRange range)
      : units_{units[0], units[1]},
        is_f16_(range == ProbRange::f16),
        largest_sum_(range == ProbRange::wide ? kWideHeadroom
                                              : kHeadroom * (is_f16_ ? 1 << kLift : 1)) {}

  /// Turns a block's S into P, and rescales the earlier blocks' output if m moves.
  template <int Keys, class Probs, class Output>
  FOVEAL_DEVICE void update(Fragment<Keys>& scores, Probs& probs, Output& output) {
    uint32_t rows_to_move = unsettled_rows_ & kBothRows;
    bool any_moves = __any_sync(kWholeWarp, rows_to_move != 0);
    float sums[2];
    do {
      if (any_moves) move_max(scores, output, rows_to_move);
      Fragment<Keys> powers;
      powers.for_each([&](int row, int n, float& x) {
        x = fast_exp2(fmaf(scores(row, n), to_log2(row), -offset_[row]));
      });
      probs.assign(powers);
      sums[0] = lane_sum(powers, 0);
      sums[1] = lane_sum(powers, 1);
      rows_to_move = rows_where([&](int row) { return is_too_large(sums[row]); });
      any_moves = __any_sync(kWholeWarp, is_too_large(sums[0]) || is_too_large(sums[1]) ||
                                             is_too_small(sums[0]) || is_too_small(sums[1]));
      if (is_f16_ && any_moves) {
        // Hidden keys give small sums too, and ask for nothing.
        const uint32_t faint = rows_where([&](int row) {
          return is_faint(is_too_small(sums[row])) && is_too_small(sums[row]) && sums[row] > 0;
        });
        rows_to_move = ((rows_to_move | faint) & ~(unsettled_rows_ >> kPinned)) | faint << kFaint;
        any_moves = __any_sync(kWholeWarp, (rows_to_move & kBothRows) != 0);
      }
    } while (any_moves);
    sum_[0] += sums[0];
    sum_[1] += sums[1];
  }

  FOVEAL_DEVICE RowStats stats(int row) const {
    return {__fmul_rn(max_[row], units_[row]), quad_sum(sum_[row])};
  }

 private:
  /// How far above a block's maximum P may grow before m moves. A lane's sum counts.
  static constexpr float kHeadroom = 0x1.ffp10F;
  static constexpr float kWideHeadroom = 0x1p56F;
  /// A row whose m rose by more octaves than this is expected to rise again.
  static constexpr float kLeap = 5;
  /// In f16 a block's maximum becomes 2^5, so that the headroom ends at f16's largest number. If P
  /// is too small even so, it becomes 2^14.
  static constexpr int kLift = 5;
  static constexpr int kFullLift = 14;
  /// Below this a lane's sum is made of f16's subnormals.
  static constexpr float kSmallestF16Sum = 0x1p-11F;
  /// m moves down only until the row sum is 2^36. Smaller P no longer count.
  static constexpr float kLargestSumOctaves = 36;

  /// Bits 0 and 1 stand for the lane's two rows. Shifted by `kFaint`, they say that a move is
  /// wanted for a P that is too small. Shifted by `kPinned`, that a row must not move again in this
  /// block.
  static constexpr uint32_t kBothRows = 3;
  static constexpr int kFaint = 2;
  static constexpr int kPinned = 2;

  template <class Test>
  FOVEAL_DEVICE static uint32_t rows_where(Test test) {
    return (test(0) ? 1 : 0) | (test(1) ? 2 : 0);
  }

  FOVEAL_DEVICE float to_log2(int row) const { return units_[row] * kLog2E; }
  FOVEAL_DEVICE float octave(int row) const { return fast_reciprocal(to_log2(row)); }
  FOVEAL_DEVICE bool is_too_large(float sum) const { return sum > largest_sum_; }
  FOVEAL_DEVICE bool is_too_small(float sum) const { return is_f16_ && sum < kSmallestF16Sum; }

  /// A row is faint if P is too small in three of its four lanes, since one may hold a sink.
  FOVEAL_DEVICE static bool is_faint(bool is_lane_small) {
    return __popc(__ballot_sync(kWholeWarp, is_lane_small) >> (lane_index() & ~3) & 0xF) >= 3;
  }

  /// Where a row's m goes, for a block whose maximum is `top`. It is rounded up, so that P cannot
  /// overflow beside a huge m.
  FOVEAL_DEVICE float raised_max(int row, float top) const {
    return fmaxf(max_[row], is_f16_ ? __fmaf_ru(-kLift, octave(row), top) : top);
  }
  FOVEAL_DEVICE float lowered_max(int row, float top) const {
    const float room = fmaxf(kLargestSumOctaves - fast_log2(quad_sum(sum_[row])), 0);
    return fmaxf(__fmaf_ru(-kFullLift, octave(row), top), __fmaf_ru(-room, octave(row), max_[row]));
  }

  /// Moves m in the rows that any lane wants it for: O and the row sum *= exp(m_before - m).
  template <int Keys, class Output>
  FOVEAL_DEVICE void move_max(Fragment<Keys>& scores, Output& output, uint32_t rows) {
    rows = quad_or(rows);
    const float tops[2] = {row_max(scores, 0), row_max(scores, 1)};
    float next[2] = {raised_max(0, tops[0]), raised_max(1, tops[1])};
    if (is_f16_ && __any_sync(kWholeWarp, rows > kBothRows)) [[unlikely]] {
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row) {
        const float lowered = lowered_max(row, tops[row]);
        if ((rows >> kFaint & 1U << row) != 0) next[row] = lowered;
      }
    }
    float correction[2];
    float excess[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const uint32_t bit = 1U << row;
      const bool moves_row = (rows & bit) != 0;
      const float before = max_[row];
      max_[row] = moves_row ? next[row] : before;
      const bool had_keys = before != -kInfinity && max_[row] != before;
      const float rise = had_keys ? (max_[row] - before) * to_log2(row) : 0;
      correction[row] = had_keys ? fast_exp2(-rise) : 1;
      sum_[row] = __fmul_rn(sum_[row], correction[row]);

      // A large m is subtracted from S exactly, here, so its row comes back for every block.
      const float offset = max_[row] * to_log2(row);
      const bool is_moderate = fabsf(offset) <= kLargeOffset;
      offset_[row] = is_moderate ? offset : 0;
      excess[row] = moves_row && !is_moderate && max_[row] != -kInfinity ? max_[row] : 0;
      const bool is_pinned = is_f16_ && (!is_moderate || (rows >> kFaint & bit) != 0);
      const bool is_unsettled = is_pinned || !is_moderate || rise > kLeap;
      // A hidden block changes nothing, so that skipping it gives the same bits.
      if (moves_row && tops[row] != -kInfinity) {
        unsettled_rows_ = (unsettled_rows_ & ~(is_f16_ ? bit | bit << kPinned : bit)) |
                          (is_unsettled ? bit : 0) | (is_pinned ? bit << kPinned : 0);
      }
    }
    if (__any_sync(kWholeWarp, correction[0] != 1 || correction[1] != 1)) {
      output.scale_rows(correction);
    }
    if (__any_sync(kWholeWarp, excess[0] != 0 || excess[1] != 0)) {
      scores.for_each([&](int row, int, float& x) { x -= excess[row]; });
    }
  }

  float units_[2];
  bool is_f16_;
  float largest_sum_;
  float max_[2] = {-kInfinity, -kInfinity};  ///< m, in the units of S.
  float offset_[2] = {};
  float sum_[2] = {};  ///< Of this lane's columns.
  /// A bit for each row that takes the next block's maximum before it computes P.
  uint32_t unsettled_rows_ = kBothRows;
};

/// Stands in for an output that is not in the warp's registers.
struct Corrections {
  float2 factors{1, 1};

  FOVEAL_DEVICE void scale_rows(const float (&by)[2]) {
    factors = {factors.x * by[0], factors.y * by[1]};
  }
};

}  // namespace foveal::cuda
