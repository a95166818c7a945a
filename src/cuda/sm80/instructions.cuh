// Ampere's matrix and copy instructions, one function each.
#pragma once

#include "cuda/ptx/mma.cuh"

namespace foveal::cuda::sm80 {

/// An 8x8 matrix of 16-bit elements, two a lane.
FOVEAL_DEVICE uint32_t transposed(uint32_t pair) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// Starts a copy to shared memory. If `is_blank` it writes zeros and reads nothing.
template <int Bytes>
FOVEAL_DEVICE void copy_async(uint32_t to, const std::byte* from, bool is_blank = false) {
#define FOVEAL_COPY(cache)                                                     \
  asm volatile("{ .reg .pred blank; setp.ne.b32 blank, %3, 0; cp.async." cache \
               " [%0], [%1], %2, blank; }" ::"r"(to),                          \
               "l"(from), "n"(Bytes), "r"(static_cast<int>(is_blank))          \
               : "memory")
  // Only the widest copy can bypass L1.
  if constexpr (Bytes == 16) {
    FOVEAL_COPY("cg.shared.global.L2::128B");
  } else {
    FOVEAL_COPY("ca.shared.global");
  }
#undef FOVEAL_COPY
}

/// Four e4m3 numbers as two pairs of f16.
FOVEAL_DEVICE void fp8_to_f16(uint32_t word, uint32_t* pairs) {
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs[0]), "=r"(pairs[1])
      : "r"(word));
#else
  FOVEAL_UNROLL
  for (int i = 0; i < 2; ++i) {
    const uint32_t spread = __byte_perm(word, 0, i == 0 ? 0x1404 : 0x3424);
    const uint32_t magnitudes = spread >> 1 & 0x3F803F80U;
    // Only a NaN's magnitude carries into the exponent's top bit.
    const uint32_t nans = (magnitudes + 0x00800080U) & 0x40004000U;
    const auto scaled_down = same_bits<__half2>((spread & 0x80008000U) | magnitudes | nans);
    pairs[i] = same_bits<uint32_t>(__hmul2(scaled_down, __float2half2_rn(256)));
  }
#endif
}

}  // namespace foveal::cuda::sm80
