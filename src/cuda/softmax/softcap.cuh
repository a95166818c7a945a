// The softcap, for both passes.
#pragma once

#include <cfloat>

#include "core/problem.hpp"
#include "cuda/ptx/fragment.cuh"

namespace foveal::cuda {

/// S = softcap tanh(scale S / softcap), or only the scale without one. `T` is q's type.
template <class T, int Keys>
FOVEAL_DEVICE void scale_and_cap(Fragment<Keys>& scores, const Problem& p) {
  // The quick tanh is off by 2e-7 of the cap, which 16-bit probabilities do not notice up to here.
  constexpr float kLargestQuickCap = sizeof(T) == 2 ? 128 : 0;
  // An infinite slope would turn a dot product of zero into NaN.
  const auto finite = [](float slope) { return fmaxf(fminf(slope, FLT_MAX), -FLT_MAX); };
  if (p.softcap > 0 && p.softcap <= kLargestQuickCap) {
    const float slope = finite(2 * kLog2E * __fdividef(p.scale, p.softcap));
    scores.for_each([&](int, int, float& x) {
      x = fmaf(-2 * p.softcap, fast_reciprocal(fast_exp2(x * slope) + 1), p.softcap);
    });
  } else if (p.softcap != 0) {
    const float slope = finite(__fdividef(p.scale, p.softcap));
    scores.for_each([&](int, int, float& x) { x = __fmul_rn(p.softcap, tanhf(x * slope)); });
  } else {
    scores.for_each([&](int, int, float& x) { x = __fmul_rn(x, p.scale); });
  }
}

}  // namespace foveal::cuda
