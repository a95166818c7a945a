// The shared kernels are written in the Metal Shading Language. This is the part of it that they
// use, for HIP. Include it after every other library's headers, since it defines common words away.
#pragma once

#include "hip/wave.hpp"
#include "shader/kernels/arguments.h"
#include "shader/kernels/layout.h"

// clang infers address spaces.
#define device
#define constant
#define threadgroup
#define thread

#ifndef INFINITY
#define INFINITY __builtin_inff()
#endif

namespace kernels {

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned;
using uint2 [[gnu::vector_size(8)]] = uint;
using uint4 [[gnu::vector_size(16)]] = uint;
using half = _Float16;

template <class To, class From>
FOVEAL_INLINE To as_type(From from) {
  return __builtin_bit_cast(To, from);
}

/// None of these GPUs converts to bf16 in one instruction.
struct bfloat {
  ushort bits;

  bfloat() = default;
  FOVEAL_INLINE explicit bfloat(float x) {
    const uint wide = as_type<uint>(x);
    bits = __builtin_isnan(x) ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  FOVEAL_INLINE explicit operator float() const { return as_type<float>(uint{bits} << 16); }
};

template <class A, class B>
struct is_same {
  static constexpr bool value = __is_same(A, B);
};

using foveal::hip::exp2;
using foveal::hip::fabs;
using foveal::hip::fma;
using foveal::hip::fmax;
using foveal::hip::kLanes;
using foveal::hip::log2;

enum class mem_flags { mem_threadgroup, mem_device };
FOVEAL_INLINE void threadgroup_barrier(mem_flags) { foveal::hip::barrier(); }

FOVEAL_INLINE bool simd_any(bool condition) { return foveal::hip::any(condition); }

FOVEAL_INLINE int simd_broadcast_first(int x) { return __builtin_amdgcn_readfirstlane(x); }

template <class T>
FOVEAL_INLINE T simd_shuffle_xor(T x, ushort mask) {
  return foveal::hip::shuffle_xor(x, mask);
}

using atomic_uint = uint;
enum memory_order { memory_order_relaxed };
FOVEAL_INLINE void atomic_fetch_max_explicit(atomic_uint* at, uint x, memory_order) {
  __hip_atomic_fetch_max(at, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
/// Only for threadgroup memory.
FOVEAL_INLINE uint atomic_exchange_explicit(atomic_uint* at, uint x, memory_order) {
  return __hip_atomic_exchange(at, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}

}  // namespace kernels
