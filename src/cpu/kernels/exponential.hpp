#pragma once

#include "cpu/kernels/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// An exponential is a long chain of dependent steps. This many side by side keep the core busy.
inline constexpr int kInterleave = 4;

/// exp(unit * x) to a relative 2e-7, for arguments below 88. From -88 down it is exactly 0, and NaN
/// stays NaN.
class Exponential {
 public:
  HWY_INLINE explicit Exponential(float unit)
      : to_base_2_(splat(unit * kLog2E)), floor_(splat(-88 / unit)) {}

  /// Each result is `power * (1 + fraction * slope)`.
  template <int Count>
  HWY_INLINE void split(const Vec (&x)[Count], Vec (&power)[Count], Vec (&fraction)[Count],
                        Vec (&slope)[Count]) const {
    // Adding this rounds to a whole number, and leaves it with the exponent's bias in the low bits.
    const Vec rounder = splat(0x1.8p23F + 127);
    FOVEAL_UNROLL
    for (int i = 0; i < Count; ++i) {
      // On x86 a maximum with NaN is its second operand.
      fraction[i] =
          HWY_ARCH_X86 ? hn::Max(floor_, x[i]) : hn::IfThenElse(x[i] < floor_, floor_, x[i]);
      power[i] = hn::MulAdd(fraction[i], to_base_2_, rounder);
    }
    FOVEAL_UNROLL
    for (int i = 0; i < Count; ++i) {
      fraction[i] = hn::MulAdd(fraction[i], to_base_2_, rounder - power[i]);
      power[i] = from_bits(hn::ShiftLeft<23>(bits_of(power[i])));
      slope[i] = splat(0.0013264727F);
    }
    constexpr float kCoefficients[] = {0.009671513F, 0.055507336F, 0.24022242F, 0.693147F};
    FOVEAL_UNROLL
    for (const float coefficient : kCoefficients) {
      FOVEAL_UNROLL
      for (int i = 0; i < Count; ++i)
        slope[i] = hn::MulAdd(fraction[i], slope[i], splat(coefficient));
    }
  }

  template <int Count>
  HWY_INLINE void apply(Vec (&x)[Count]) const {
    Vec power[Count];
    Vec fraction[Count];
    Vec slope[Count];
    split(x, power, fraction, slope);
    FOVEAL_UNROLL
    for (int i = 0; i < Count; ++i) x[i] = power[i] * hn::MulAdd(fraction[i], slope[i], splat(1));
  }

 private:
  Vec to_base_2_;
  Vec floor_;
};

HWY_INLINE Vec exp(Vec x) {
  Vec one[] = {x};
  Exponential(1).apply(one);
  return one[0];
}

/// Through exp(x) - 1, which keeps its relative accuracy near 0.
HWY_INLINE Vec tanh(Vec x) {
  Vec power[1];
  Vec fraction[1];
  Vec slope[1];
  Exponential(2).split({hn::Neg(hn::Abs(x))}, power, fraction, slope);
  const Vec less_one = hn::MulAdd(*power * *fraction, *slope, *power - splat(1));
  return hn::CopySign(less_one / (less_one + splat(2)), x);
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
