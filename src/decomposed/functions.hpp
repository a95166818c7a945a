// Elementary functions for the host, CUDA and HIP, whose kernels have no mathematics library.
#pragma once

#include "core/portable.hpp"

#ifdef __HIP__
#define FOVEAL_BUILT_IN(function) __builtin_##function
#else
#include <cmath>
#define FOVEAL_BUILT_IN(function) function
#endif

namespace foveal::decomposed {

/// Passes over a NaN.
FOVEAL_SHARED float larger(float a, float b) { return FOVEAL_BUILT_IN(fmaxf)(a, b); }
FOVEAL_SHARED float magnitude(float x) { return FOVEAL_BUILT_IN(fabsf)(x); }
FOVEAL_SHARED float with_sign_of(float x, float size) {
  return FOVEAL_BUILT_IN(copysignf)(size, x);
}
FOVEAL_SHARED float logarithm(float x) { return FOVEAL_BUILT_IN(log2f)(x) * kLn2; }

// CUDA's own take several instructions more, for the sake of subnormals and of the last bit.
#ifdef __CUDA_ARCH__
FOVEAL_SHARED float exponential(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * kLog2E));
  return x;
}
FOVEAL_SHARED float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
  return x;
}
#else
FOVEAL_SHARED float exponential(float x) { return FOVEAL_BUILT_IN(exp2f)(x * kLog2E); }
FOVEAL_SHARED float reciprocal(float x) { return 1 / x; }
#endif

FOVEAL_SHARED float hyperbolic_tangent(float x) {
  if (magnitude(x) > 0.8F) return 1 - 2 * reciprocal(exponential(2 * x) + 1);
  // Near zero that form cancels. This is Lambert's continued fraction, to its fifth term.
  const float square = x * x;
  return x - x * square * (315 + 14 * square) * reciprocal(945 + square * (420 + 15 * square));
}

/// The nearest value in f16's finite range. A NaN stays one.
FOVEAL_SHARED float saturated(float x) {
  constexpr float kLargestF16 = 65504;
  return magnitude(x) > kLargestF16 ? with_sign_of(x, kLargestF16) : x;
}

}  // namespace foveal::decomposed
