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

/// Over this lane's columns.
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
/// maximum of a row's first block, and moves only when a later block's maximum is too far above it.
/// In f16 it also moves down where P would underflow, as behind an attention sink, which scales up
/// the f32 output so far.
///
/// As a rule a block takes no maximum: the row sums, which are needed anyway, show whether m may
/// have to move. Only then is the block redone with its maximum, and the next few take theirs at
/// once. A row's own maxima alone decide its m, so its bits do not depend on its neighbours.
class OnlineSoftmax {
 public:
  /// A score is `unit` times the numbers that `update` gets. `unit` is positive.
  FOVEAL_DEVICE OnlineSoftmax(float unit, ProbRange range) : OnlineSoftmax({unit, unit}, range) {}
  FOVEAL_DEVICE OnlineSoftmax(const float (&units)[2], ProbRange range)
      : units_{units[0], units[1]}, range_(range) {}

  /// Turns a block's S into P, and rescales the earlier blocks' output if m moves.
  template <int Keys, class Probs, class Output>
  FOVEAL_DEVICE void update(Fragment<Keys>& scores, Probs& probs, Output& output) {
    float sums[2];
    if (wary_blocks_ > 0 || !exponentiate(scores, probs, sums)) [[unlikely]] {
      follow_max(scores, output);
      exponentiate(scores, probs, sums);
    }
    sum_[0] += sums[0];
    sum_[1] += sums[1];
  }

  FOVEAL_DEVICE RowStats stats(int row) const {
    return {__fmul_rn(of_row(max_, row), units_[row]), quad_sum(sum_[row])};
  }

 private:
  static constexpr int kWaryBlocks = 4;

  // In f16 a block's maximum becomes at most 2^14, and its runner-up 2^3 if that leaves room. The
  // runner-up is the maximum of the half of the row that lacks the other, which may be a sink.
  static constexpr int kTopLift = 14;
  static constexpr int kLift = 3;
  /// A block whose runner-up is below 2^-13 is faint: most of its P are f16's subnormals.
  static constexpr float kFaintOctaves = -13;
  static constexpr float kFaintProb = 0x1.1p-13F;
  /// m stays within this many octaves of its highest value, and keys far below that do not count.
  static constexpr int kDeepestFall = 28;
  static constexpr float kLostOctaves = -64;

  FOVEAL_DEVICE bool is_f16() const { return range_ == ProbRange::f16; }
  /// m moves when a P would be more than this many octaves above 1.
  FOVEAL_DEVICE float headroom() const {
    return is_f16() ? 15.75F : range_ == ProbRange::wide ? 55.75F : 10.75F;
  }
  /// A little below such a P.
  FOVEAL_DEVICE float large_sum() const {
    return is_f16() ? 0x1.ap15F : range_ == ProbRange::wide ? 0x1.ap55F : 0x1.ap10F;
  }

  /// Computes P and the lane's sums. Returns false at least in every block in which `follow_max`
  /// would move the m of one of the warp's rows.
  template <int Keys, class Probs>
  FOVEAL_DEVICE bool exponentiate(const Fragment<Keys>& scores, Probs& probs, float (&sums)[2]) {
    constexpr float kSmallSum = kFaintProb * Fragment<Keys>::kPerRow;
    Fragment<Keys> powers;
    powers.for_each([&](int row, int n, float& x) {
      x = fast_exp2(fmaf(scores(row, n), units_[row] * kLog2E, -offset_[row]));
    });
    probs.assign(powers);
    bool strays = false;
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      sums[row] = lane_sum(powers, row);
      // Hidden keys give a sum of 0, and ask for nothing.
      strays |= (sums[row] > large_sum()) | (is_f16() & (sums[row] < kSmallSum) & (sums[row] > 0));
    }
    if (!__any_sync(kWholeWarp, strays)) [[likely]]
      return true;
    wary_blocks_ = kWaryBlocks;
    return false;
  }

  /// A lane keeps the m of one of its two rows, which halves the work on it: the odd ones of row 1.
  FOVEAL_DEVICE static bool keeps_row_1() { return lane_register() % 2 != 0; }
  FOVEAL_DEVICE static float of_row(float kept, int row) {
    return __shfl_sync(kWholeWarp, kept, row, 2);
  }

  /// Moves m where the block asks for it: O and the row sum *= exp(m_before - m).
  template <int Keys, class Output>
  FOVEAL_DEVICE void follow_max(Fragment<Keys>& scores, Output& output) {
    const float own[2] = {lane_max(scores, 0), lane_max(scores, 1)};
    const float half = fmaxf(keeps_row_1() ? own[1] : own[0],
                             __shfl_xor_sync(kWholeWarp, keeps_row_1() ? own[0] : own[1], 1));
    const float other_half = __shfl_xor_sync(kWholeWarp, half, 2);
    const float to_log2 = (keeps_row_1() ? units_[1] : units_[0]) * kLog2E;
    const float before = max_;
    max_ = next_max(fmaxf(half, other_half), fminf(half, other_half), to_log2);
    const float offset = max_ * to_log2;
    const bool is_moderate = fabsf(offset) <= kLargeOffset;
    --wary_blocks_;
    if (!__any_sync(kWholeWarp, max_ != before || !is_moderate)) return;

    if (is_f16()) least_max_ = fmaxf(least_max_, below(max_, kDeepestFall, to_log2));
    offset_[0] = of_row(is_moderate ? offset : 0, 0);
    offset_[1] = of_row(is_moderate ? offset : 0, 1);
    const bool rescales = before != -kInfinity && max_ != before;
    if (__any_sync(kWholeWarp, rescales)) {
      const float factor = rescales ? fast_exp2((before - max_) * to_log2) : 1;
      const float factors[2] = {of_row(factor, 0), of_row(factor, 1)};
      sum_[0] = __fmul_rn(sum_[0], factors[0]);
      sum_[1] = __fmul_rn(sum_[1], factors[1]);
      output.scale_rows(factors);
      wary_blocks_ = kWaryBlocks;
    }
    if (__all_sync(kWholeWarp, is_moderate)) [[likely]]
      return;
    // A large m is subtracted from S exactly, in every block. A row with no key yet comes back too.
    wary_blocks_ = max(wary_blocks_, 1);
    const float excess = is_moderate || max_ == -kInfinity ? 0 : max_;
    if (!__any_sync(kWholeWarp, excess != 0)) return;
    const float excesses[2] = {of_row(excess, 0), of_row(excess, 1)};
    scores.for_each([&](int row, int, float& x) { x -= excesses[row]; });
  }

  /// A hidden block leaves m as it is, so that skipping it gives the same bits.
  FOVEAL_DEVICE float next_max(float top, float runner_up, float to_log2) const {
    const auto octaves = [&](float score) { return (score - max_) * to_log2; };
    if (!is_f16()) return octaves(top) > headroom() ? top : max_;
    const auto is_faint = [&](float score) {
      return octaves(score) < kFaintOctaves && octaves(score) > kLostOctaves;
    };
    const float placed = fmaxf(below(top, kTopLift, to_log2),
                               below(runner_up == -kInfinity ? top : runner_up, kLift, to_log2));
    const bool moves = (octaves(top) > headroom()) | is_faint(top) | is_faint(runner_up);
    return moves ? fmaxf(placed, least_max_) : max_;
  }

  /// Rounded up, so that P cannot overflow beside a huge m.
  FOVEAL_DEVICE static float below(float score, float octaves, float to_log2) {
    return __fmaf_ru(-octaves, fast_reciprocal(to_log2), score);
  }

  float units_[2];
  ProbRange range_;
  /// m of the row that the lane keeps, in the units of S, and how far it may fall.
  float max_ = -kInfinity;
  float least_max_ = -kInfinity;
  float offset_[2] = {};
  float sum_[2] = {};  ///< Of this lane's columns.
  /// The coming blocks that take their maximum before they compute P. The same in all lanes.
  int wary_blocks_ = 1;
};

/// Stands in for an output that is not in the warp's registers.
struct Corrections {
  float2 factors{1, 1};

  FOVEAL_DEVICE void scale_rows(const float (&by)[2]) {
    factors = {factors.x * by[0], factors.y * by[1]};
  }
};

}  // namespace foveal::cuda
