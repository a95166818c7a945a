// A warp's matrix products with mma.sync, which every GPU from Ampere on has.
#pragma once

#include "cuda/ptx/ptx.cuh"

namespace foveal::cuda {

/// `sum += a * b` for 16 rows and 8 columns, over 16 elements of f16 or bf16, or 8 of TF32.
template <class T>
FOVEAL_DEVICE void multiply_add(float* sum, const uint32_t* a, uint32_t b0, uint32_t b1) {
#define FOVEAL_MMA(shape, type)                                \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type  \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "    \
      "{%0, %1, %2, %3};"                                      \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
    FOVEAL_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, BFloat>) {
    FOVEAL_MMA("m16n8k16", "bf16");
  } else {
    FOVEAL_MMA("m16n8k8", "tf32");
  }
#undef FOVEAL_MMA
}

/// `x` is `high + low`, less the low bits of `low` that the tensor cores ignore.
template <int Count>
struct Halves {
  uint32_t high[Count] = {};
  uint32_t low[Count] = {};

  /// Rounding one operand of each product keeps the product of the lows, left out, unbiased.
  template <bool Rounds>
  FOVEAL_DEVICE void set(int i, uint32_t bits) {
    high[i] = (bits + (Rounds ? 0x1000U : 0)) & 0xFFFFE000U;
    low[i] = __float_as_uint(__uint_as_float(bits) - __uint_as_float(high[i]));
  }
};

/// `sum += a * b` at the accuracy of f32 (3xTF32): three of the four products of the halves.
FOVEAL_DEVICE void add_split_product(float* sum, const Halves<4>& a, uint32_t b0, uint32_t b1) {
  Halves<2> b;
  b.set<false>(0, b0);
  b.set<false>(1, b1);
  multiply_add<float>(sum, a.low, b.high[0], b.high[1]);
  multiply_add<float>(sum, a.high, b.low[0], b.low[1]);
  multiply_add<float>(sum, a.high, b.high[0], b.high[1]);
}

}  // namespace foveal::cuda
