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

/// The exponents that P can have once it is rounded for the product with V.
enum class ProbRange { f32, f16 };

template <class T>
inline constexpr ProbRange kProbRange = std::is_same_v<T, Half> ? ProbRange::f16 : ProbRange::f32;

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
      : units_{units[0], units[1]}, is_f16_(range == ProbRange::f16) {}

  /// Turns a block's S into P, and rescales the earlier blocks' output if m moves.
  template <int Keys, class Probs, class Output>
  FOVEAL_DEVICE void update(Fragment<Keys>& scores, Probs& probs, Output& output) {
    Moves moves{.wanted = unsettled_rows_};
    bool any_moves = __any_sync(kWholeWarp, moves.wanted != 0);
    float sums[2];
    do {
      if (any_moves) move_max(scores, output, moves);
      Fragment<Keys> powers;
      powers.for_each([&](int row, int n, float& x) {
        x = fast_exp2(fmaf(scores(row, n), to_log2(row), -offset_[row]));
      });
      probs.assign(powers);
      sums[0] = lane_sum(powers, 0);
      sums[1] = lane_sum(powers, 1);
      moves.wanted = rows_where([&](int row) { return is_too_large(sums[row]); });
      any_moves = __any_sync(kWholeWarp, is_too_large(sums[0]) || is_too_large(sums[1]) ||
                                             is_too_small(sums[0]) || is_too_small(sums[1]));
      if (is_f16_ && any_moves) any_moves = find_f16_moves(sums, moves);
    } while (any_moves);
    sum_[0] += sums[0];
    sum_[1] += sums[1];
  }

  FOVEAL_DEVICE RowStats stats(int row) const {
    return {__fmul_rn(max_[row], units_[row]), quad_sum(sum_[row])};
  }

 private:
  // All of these are powers of two.
  /// How far above a block's maximum P may grow before m moves. A lane's sum counts.
  static constexpr float kHeadroom = 0x1.ffp10F;
  /// A row whose m rose by more octaves than this is expected to rise again.
  static constexpr float kLeap = 5;
  /// In f16 a block's maximum becomes 2^5, so that the headroom ends at f16's largest number. If P
  /// is too small even so, it becomes 2^14.
  static constexpr int kLift = 5;
  static constexpr int kFullLift = 14;
  /// Below this sum a lane's P is deep among f16's subnormals.
  static constexpr float kSmallestF16Sum = 0x1p-11F;
  /// m moves down only until the row sum is 2^36, and for P that is at least 2^-44 of it.
  static constexpr float kLargestSumOctaves = 36;
  static constexpr float kNegligible = 0x1p-44F;

  /// Bits 0 and 1 stand for the lane's two rows.
  struct Moves {
    uint32_t wanted = 0;
    /// Those of the wanted whose P was too small.
    uint32_t faint = 0;
    /// The rows that must not move again in this block.
    uint32_t final = 0;
  };

  template <class Test>
  FOVEAL_DEVICE static uint32_t rows_where(Test test) {
    return (test(0) ? 1 : 0) | (test(1) ? 2 : 0);
  }

  FOVEAL_DEVICE float to_log2(int row) const { return units_[row] * kLog2E; }
  FOVEAL_DEVICE bool is_too_large(float sum) const {
    return sum > (is_f16_ ? kHeadroom * (1 << kLift) : kHeadroom);
  }
  FOVEAL_DEVICE bool is_too_small(float sum) const { return is_f16_ && sum < kSmallestF16Sum; }

  /// Hidden keys give small sums too, and ask for nothing.
  FOVEAL_DEVICE bool find_f16_moves(const float (&sums)[2], Moves& moves) const {
    moves.faint = quad_or(rows_where([&](int row) {
      const float negligible = kNegligible * quad_sum(sum_[row] + sums[row]);
      return is_too_small(sums[row]) && sums[row] > negligible;
    }));
    moves.wanted = (moves.wanted | moves.faint) & ~moves.final;
    return __any_sync(kWholeWarp, moves.wanted != 0);
  }

  /// Where a row's m goes, for a block whose maximum is `top`.
  FOVEAL_DEVICE float next_max(int row, float top, bool is_faint) const {
    if (!is_f16_) return fmaxf(max_[row], top);
    const float octave = fast_reciprocal(to_log2(row));
    const float room = fmaxf(kLargestSumOctaves - fast_log2(quad_sum(sum_[row])), 0);
    // Rounded up, so that P cannot overflow beside a huge m.
    const float lifted = __fmaf_ru(is_faint ? -kFullLift : -kLift, octave, top);
    return top == -kInfinity ? max_[row] : fmaxf(lifted, __fmaf_ru(-room, octave, max_[row]));
  }

  /// Moves m in the rows that any lane wants it for: O and the row sum *= exp(m_before - m).
  template <int Keys, class Output>
  FOVEAL_DEVICE void move_max(Fragment<Keys>& scores, Output& output, Moves& moves) {
    const uint32_t rows = quad_or(moves.wanted);
    float correction[2];
    float excess[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const uint32_t bit = 1U << row;
      const bool moves_row = (rows & bit) != 0;
      const bool is_faint = moves_row && (moves.faint & bit) != 0;
      const float before = max_[row];
      const float next = next_max(row, row_max(scores, row), is_faint);
      max_[row] = moves_row ? next : before;
      const bool had_keys = before != -kInfinity && max_[row] != before;
      const float rise = had_keys ? (max_[row] - before) * to_log2(row) : 0;
      correction[row] = had_keys ? fast_exp2(-rise) : 1;
      sum_[row] = __fmul_rn(sum_[row], correction[row]);

      // A large m is subtracted from S exactly, here, so its row comes back for every block.
      const float offset = max_[row] * to_log2(row);
      const bool is_moderate = fabsf(offset) <= kLargeOffset;
      offset_[row] = is_moderate ? offset : 0;
      excess[row] = moves_row && !is_moderate && max_[row] != -kInfinity ? max_[row] : 0;
      if (moves_row) unsettled_rows_ &= ~bit;
      if (!is_moderate || is_faint || rise > kLeap) unsettled_rows_ |= bit;
      if (!is_moderate || is_faint) moves.final |= bit;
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
  float max_[2] = {-kInfinity, -kInfinity};  ///< m, in the units of S.
  float offset_[2] = {};
  float sum_[2] = {};  ///< Of this lane's columns.
  /// A bit for each row that takes the next block's maximum before it computes P.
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
