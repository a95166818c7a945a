// An attention kernel's output on its way into fp8 or nvfp4. Every kernel that ends a row uses
// these, so a batch-invariant row has the same bits whichever does.
#pragma once

#ifdef FOVEAL_HAS_FP4_CONVERSION
#include <cuda_fp4.h>
#endif

#include "core/encode.hpp"
#include "cuda/ptx/ptx.cuh"

namespace foveal::cuda {

/// Two floats as adjacent e4m3 bytes, as `to_fp8` rounds them.
FOVEAL_DEVICE uint32_t pack_fp8(float first, float second) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
  return pair;
#else
  return to_fp8(first) | to_fp8(second) << 8;
#endif
}

FOVEAL_DEVICE uint32_t pack_fp8(float first, float second, float third, float fourth) {
#if __CUDA_ARCH__ >= 890
  // In this form the second conversion joins the halves too.
  uint32_t four;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(four)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return four;
#else
  return pack_fp8(first, second) | pack_fp8(third, fourth) << 16;
#endif
}

/// The channels under one fp8 scale.
class Fp8Block {
 public:
  static constexpr int kChannels = kFp8OutputChannels;
  static constexpr int kBits = 8;

  FOVEAL_DEVICE static float larger(float largest, float x) {
    return fmaxf(largest, finite_magnitude(x));
  }
  FOVEAL_DEVICE Fp8Block(float largest, float /*global_scale*/)
      : scale(fp8_scale(largest)), inverse_(fast_reciprocal(scale)) {}

  FOVEAL_DEVICE uint32_t encode(const float (&x)[4]) const {
    return pack_fp8(x[0] * inverse_, x[1] * inverse_, x[2] * inverse_, x[3] * inverse_);
  }

  float scale;

 private:
  float inverse_;
};

/// The channels under one nvfp4 scale.
class Nvfp4Block {
 public:
  static constexpr int kChannels = kNvfp4Channels;
  static constexpr int kBits = 4;

  /// Keeps a NaN, which only the scale can show.
  FOVEAL_DEVICE static float larger(float largest, float x) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(x)));
    return largest;
  }
  FOVEAL_DEVICE Nvfp4Block(float largest, float global_scale)
      : scale(static_cast<uint8_t>(pack_fp8(nvfp4_scale(largest, global_scale), 0))),
        inverse_(scale == 0 ? 0 : global_scale * fast_reciprocal(from_fp8(scale))) {}

  FOVEAL_DEVICE uint16_t encode(const float (&x)[4]) const {
#ifdef FOVEAL_HAS_FP4_CONVERSION
    const auto pair = [&](int i) {
      return __nv_cvt_float2_to_fp4x2({x[i] * inverse_, x[i + 1] * inverse_}, __NV_E2M1,
                                      cudaRoundNearest);
    };
    return static_cast<uint16_t>(pair(0) | pair(2) << 8);
#else
    uint32_t codes = 0;
    FOVEAL_UNROLL
    for (int i = 3; i >= 0; --i) {
      codes = __funnelshift_l(__float_as_uint(x[i]), codes, 1) * 8 + fp4_magnitude(x[i] * inverse_);
    }
    return static_cast<uint16_t>(codes);
#endif
  }

  uint8_t scale;

 private:
  float inverse_;
};

/// The largest among `Lanes` adjacent lanes.
template <class Block, int Lanes>
FOVEAL_DEVICE float largest_across(float largest) {
  FOVEAL_UNROLL
  for (int distance = 1; distance < Lanes; distance *= 2) {
    largest = Block::larger(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
  }
  return largest;
}

/// One query's angles, which are adjacent f32, for the pairs from some channel of a row on.
class Angles {
 public:
  FOVEAL_DEVICE Angles(const Problem& p, Slot slot, int channel)
      : pairs_(p.out_rotation.pairs),
        first_(pairs_ - (p.dv - channel) / 2),
        cos_(reinterpret_cast<const float*>(p.out_rotation.cos.at(slot.outer, slot.token, 0)) +
             first_),
        sin_(reinterpret_cast<const float*>(p.out_rotation.sin.at(slot.outer, slot.token, 0)) +
             first_) {}

  /// Turns back the `n`th of those pairs, if it is a rotated one.
  FOVEAL_DEVICE void unrotate(int n, float& even, float& odd) const {
    const bool is_rotated = static_cast<uint32_t>(first_ + n) < static_cast<uint32_t>(pairs_);
    const float cos = is_rotated ? cos_[n] : 0;
    const float sin = is_rotated ? sin_[n] : 0;
    const float first = even;
    even = is_rotated ? __fmaf_rn(first, cos, __fmul_rn(odd, sin)) : even;
    odd = is_rotated ? __fmaf_rn(odd, cos, -__fmul_rn(first, sin)) : odd;
  }

 private:
  int pairs_;
  int first_;
  const float* cos_;
  const float* sin_;
};

}  // namespace foveal::cuda
