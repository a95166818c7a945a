#pragma once

#include "cpu/kernels/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// An exponential is a long chain of dependent steps. This many side by side keep the core busy.
inline constexpr int kInterleave = 4;

/// exp(scale * x) to a relative 2e-7, plus one rounding of the argument, for arguments below 88.
/// From -88 down it is exactly 0 under `FlushToZero`, and NaN stays NaN.
class Exponential {
 public:
  HWY_INLINE explicit Exponential(float scale)
      : to_base_2_(splat(scale * kLog2E)), floor_(splat(-88 / scale)) {}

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
    continue_polynomial({0.009671513F, 0.055507336F, 0.24022242F, 0.693147F}, fraction, slope);
  }

  template <int Count>
  HWY_INLINE void apply(Vec (&x)[Count]) const {
    Vec fraction[Count];
    Vec power[Count];
#if HWY_TARGET == HWY_AVX3
    // These two instructions split at the floor, and need no guard against -inf.
    FOVEAL_UNROLL
    for (int i = 0; i < Count; ++i) {
      x[i] *= to_base_2_;
      fraction[i].raw = _mm512_reduce_ps(x[i].raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
      power[i] = splat(0.0018671302F);
    }
    continue_polynomial({0.00901703F, 0.055799913F, 0.24016444F, 0.6931513F, 1}, fraction, power);
    FOVEAL_UNROLL
    for (int i = 0; i < Count; ++i)
      x[i].raw = _mm512_maskz_scalef_ps(0xFFFF, power[i].raw, x[i].raw);
#else
    Vec slope[Count];
    split(x, power, fraction, slope);
    FOVEAL_UNROLL
    for (int i = 0; i < Count; ++i) x[i] = power[i] * hn::MulAdd(fraction[i], slope[i], splat(1));
#endif
  }

 private:
  /// Horner's rule, from `sum` as the highest coefficient.
  template <int Terms, int Count>
  HWY_INLINE static void continue_polynomial(const float (&coefficients)[Terms],
                                             const Vec (&x)[Count], Vec (&sum)[Count]) {
    FOVEAL_UNROLL
    for (const float coefficient : coefficients) {
      FOVEAL_UNROLL
      for (int i = 0; i < Count; ++i) sum[i] = hn::MulAdd(x[i], sum[i], splat(coefficient));
    }
  }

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
