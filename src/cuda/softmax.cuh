// Online softmax over a warp's 16 rows, one block of keys at a time.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/weight.cuh"

namespace foveal::cuda {

/// 2^x on the FMA units, to a relative error of 1.1e-4. Exactly 0 from -127 down.
FOVEAL_DEVICE float polynomial_exp2(float x) {
  // Adding this leaves round(x) + 127, a float's exponent field, in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  x = max_or_nan(x, -127);
  const float rounded = x + kRounder;
  const float f = x - (rounded - kRounder);
  const float power = fmaf(fmaf(fmaf(0.05500893F, f, 0.24221097F), f, 0.69328293F), f, 1);
  return power * __uint_as_float(__float_as_uint(rounded) << 23);
}

/// A row's reference point follows its maximum only when that rises by a factor of 256, so after
/// the first block the output is hardly ever rescaled. Each row decides for itself. Every
/// `PolynomialEvery`th exponential is taken off the special-function unit; 0 is none.
template <int PolynomialEvery = 0>
class Softmax {
 public:
  /// A score is `unit` times the numbers that `weigh` gets. `unit` is positive.
  FOVEAL_DEVICE explicit Softmax(float unit) : unit_(unit) {}

  /// Turns a block's scores into unnormalized weights.
  template <int Keys>
  FOVEAL_DEVICE void weigh(Fragment<Keys>& scores) {
    float highest[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      highest[row] = reduce_row(scores, row, [](float a, float b) { return fmaxf(a, b); });
    }
    moved_ = __any_sync(kWholeWarp, !(highest[0] <= limit_[0] && highest[1] <= limit_[1]));
    if (moved_) move_reference(scores, highest);

    scores.for_each([&](int row, int n, float& x) {
      const float exponent = fmaf(x, to_log2(), -offset_[row]);
      const bool by_polynomial = PolynomialEvery > 0 && (n + 1) % max(PolynomialEvery, 1) == 0;
      x = by_polynomial ? polynomial_exp2(exponent) : fast_exp2(exponent);
    });
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      sum_[row] += reduce_row(scores, row, [](float a, float b) { return a + b; });
    }
  }

  /// Brings the output of the earlier blocks to the reference point of the last `weigh`.
  template <int Channels>
  FOVEAL_DEVICE void rescale(Fragment<Channels>& output) const {
    if (moved_) output.for_each([&](int row, int, float& x) { x *= correction_[row]; });
  }

  FOVEAL_DEVICE Weight weight(int row) const {
    return {__fmul_rn(reference_[row], unit_), quad_sum(sum_[row])};
  }

 private:
  static constexpr float kLog2Headroom = 8;
  /// Beyond this the rounding error of `offset_` is no longer small.
  static constexpr float kLargeOffset = 1024;

  FOVEAL_DEVICE float to_log2() const { return unit_ * kLog2E; }

  /// Two chains a row hide the latency of each step.
  template <int Keys, class Combine>
  FOVEAL_DEVICE static float reduce_row(const Fragment<Keys>& x, int row, Combine combine) {
    float chains[2] = {x(row, 0), x(row, 1)};
    FOVEAL_UNROLL
    for (int n = 2; n < Fragment<Keys>::kPerRow; ++n) {
      chains[n % 2] = combine(chains[n % 2], x(row, n));
    }
    return combine(chains[0], chains[1]);
  }

  template <int Keys>
  FOVEAL_DEVICE void move_reference(Fragment<Keys>& scores, const float (&highest)[2]) {
    const float headroom = __fdividef(kLog2Headroom, to_log2());
    bool large[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float top = quad_max(highest[row]);
      const bool rises = top > reference_[row] + headroom;
      correction_[row] = rises ? fast_exp2((reference_[row] - top) * to_log2()) : 1;
      reference_[row] = rises ? top : reference_[row];
      sum_[row] = __fmul_rn(sum_[row], correction_[row]);

      const float offset = reference_[row] == -kInfinity ? 0 : reference_[row] * to_log2();
      large[row] = fabsf(offset) > kLargeOffset;
      offset_[row] = large[row] ? 0 : offset;
      // A large reference is subtracted here, exactly, so its row has to come back for every block.
      limit_[row] = large[row] ? -kInfinity : reference_[row] + headroom;
    }
    if (__any_sync(kWholeWarp, large[0] || large[1])) {
      scores.for_each([&](int row, int, float& x) { x -= large[row] ? reference_[row] : 0; });
    }
  }

  float unit_;
  float reference_[2] = {-kInfinity, -kInfinity};
  float limit_[2] = {-kInfinity, -kInfinity};
  float offset_[2] = {};
  float sum_[2] = {};  ///< Of this lane's columns.
  float correction_[2] = {1, 1};
  bool moved_ = false;
};

}  // namespace foveal::cuda
