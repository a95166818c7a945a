// AMD's 16x16 matrix instructions, in the terms of metal/matrix.h.
//
// Their results leave a lane with a share of one column. So the products are taken transposed, with
// the staged keys or values on the left: a lane then has a share of one query's scores, and those
// are already the right operand of the next product. The order of the 16 terms of a dot product is
// free, as long as both operands have the same.
#pragma once

#include "hip/dialect.hpp"
#include "shader/kernels/memory.h"

namespace kernels {

inline constexpr int kMostSharedBytes = 64 << 10;
inline constexpr int kSide = 16;
inline constexpr int kPerLane = kSide * kSide / kLanes;
inline constexpr bool kTransposesValues = true;

#ifdef __GFX11__
/// RDNA 3 gives the even rows of a result to the lower half of the wave and the odd ones to the
/// upper. With the rows staged in that order, each lane gets adjacent ones.
FOVEAL_INLINE int stored_row(int row) { return (row & ~15) | (row & 7) << 1 | (row >> 3 & 1); }
FOVEAL_INLINE int row_of_lane(int lane) { return (lane & 1) << 3 | (lane >> 1 & 7); }
inline constexpr bool kRepeatsOperands = true;
#else
FOVEAL_INLINE int stored_row(int row) { return row; }
FOVEAL_INLINE int row_of_lane(int lane) { return lane % kSide; }
inline constexpr bool kRepeatsOperands = false;
#endif

FOVEAL_INLINE int column_of_lane(int lane) { return lane / kSide * kPerLane; }

FOVEAL_INLINE float row_max(float x) {
  x = fmax(x, simd_shuffle_xor(x, 16));
  return kLanes == 32 ? x : fmax(x, simd_shuffle_xor(x, 32));
}

FOVEAL_INLINE float row_sum(float x) {
  x += simd_shuffle_xor(x, 16);
  return kLanes == 32 ? x : x + simd_shuffle_xor(x, 32);
}

/// RDNA has no matrix instruction for f32.
template <class T>
inline constexpr bool kUsesLanes = kLanes == 32 && is_same<T, float>::value;
/// Whether a lane holds all 16 terms of its row, and not its own columns alone.
template <class T>
inline constexpr bool kHoldsRow = kRepeatsOperands || kUsesLanes<T>;

template <class T>
using Operand = Packed<T, kHoldsRow<T> ? kSide : kPerLane>;

template <class T>
FOVEAL_INLINE Operand<T> load_queries(Shared from, int pitch, int lane) {
  Operand<T> operand;
  const int first = kHoldsRow<T> ? 0 : column_of_lane(lane);
  operand.read(from + lane % kSide * pitch + first * Number<T>::kBytes);
  return operand;
}

template <class T>
FOVEAL_INLINE Operand<T> as_operand(const float* x, int lane) {
  Packed<T, kPerLane> own;
  FOVEAL_UNROLL
  for (int i = 0; i < kPerLane; ++i) own.set(i, x[i]);
  if constexpr (kHoldsRow<T>) {
    Operand<T> row;
    FOVEAL_UNROLL
    for (int i = 0; i < own.kWords; ++i) {
      const uint other = simd_shuffle_xor(own.words[i], 16);
      row.words[i] = lane < kSide ? own.words[i] : other;
      row.words[own.kWords + i] = lane < kSide ? other : own.words[i];
    }
    return row;
  } else {
    return own;
  }
}

using Sums [[gnu::vector_size(4 * kPerLane)]] = float;
using Halves [[gnu::vector_size(sizeof(Operand<half>))]] = half;
using Shorts [[gnu::vector_size(sizeof(Operand<half>))]] = short;

#if defined(__GFX11__)
#define FOVEAL_MULTIPLY_F16 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32
#define FOVEAL_MULTIPLY_BF16 __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32
#elif defined(__GFX12__)
#define FOVEAL_MULTIPLY_F16 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12
#define FOVEAL_MULTIPLY_BF16 __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12
#else
#define FOVEAL_MULTIPLY_F16(a, b, c) __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, 0, 0, 0)
#define FOVEAL_MULTIPLY_BF16(a, b, c) __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, 0, 0, 0)

/// On the f32 instruction, four terms at a time.
template <class T>
FOVEAL_INLINE Sums multiply_widened(const Operand<T>& a, const Operand<T>& b, Sums sums) {
  FOVEAL_UNROLL
  for (int i = 0; i < kPerLane; ++i) {
    sums = __builtin_amdgcn_mfma_f32_16x16x4f32(a.get(i), b.get(i), sums, 0, 0, 0);
  }
  return sums;
}

FOVEAL_INLINE Sums multiply(const Operand<float>& a, const Operand<float>& b, Sums sums) {
  return multiply_widened<float>(a, b, sums);
}
#endif

FOVEAL_INLINE Sums multiply(const Operand<half>& a, const Operand<half>& b, Sums sums) {
#ifdef __gfx90a__
  // Its f16 instruction takes all below 2^-14 for 0, and so would drop a long row's small weights.
  return multiply_widened<half>(a, b, sums);
#else
  return FOVEAL_MULTIPLY_F16(as_type<Halves>(a), as_type<Halves>(b), sums);
#endif
}

FOVEAL_INLINE Sums multiply(const Operand<bfloat>& a, const Operand<bfloat>& b, Sums sums) {
  return FOVEAL_MULTIPLY_BF16(as_type<Shorts>(a), as_type<Shorts>(b), sums);
}

template <class T>
FOVEAL_INLINE void multiply_keys(float* sums, const Operand<T>& own, Shared staged, int pitch,
                                 int lane) {
  if constexpr (kUsesLanes<T>) {
    FOVEAL_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      Operand<T> row;
      row.read(staged + stored_row(column_of_lane(lane)) * pitch + stored_row(i) * pitch);
      FOVEAL_UNROLL
      for (int k = 0; k < kSide; ++k) sums[i] = fma(row.get(k), own.get(k), sums[i]);
    }
  } else {
    Sums all;
    __builtin_memcpy(&all, sums, sizeof(all));
    all = multiply(load_queries<T>(staged, pitch, lane), own, all);
    __builtin_memcpy(sums, &all, sizeof(all));
  }
}

/// Transposed values are to the probabilities what keys are to the queries.
template <class T>
FOVEAL_INLINE void multiply_values(float* sums, const Operand<T>& probabilities, Shared values,
                                   int pitch, int lane) {
  multiply_keys<T>(sums, probabilities, values, pitch, lane);
}

}  // namespace kernels
