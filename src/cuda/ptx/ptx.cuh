// Instructions that every generation from Ampere on has, one function each.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "core/portable.hpp"

#define FOVEAL_DEVICE __device__ __forceinline__
#define FOVEAL_UNROLL _Pragma("unroll")

namespace foveal::cuda {

using Half = __half;
using BFloat = __nv_bfloat16;

inline constexpr int kWarpSize = 32;
inline constexpr uint32_t kWholeWarp = 0xFFFFFFFFU;

FOVEAL_DEVICE int lane_index() { return static_cast<int>(threadIdx.x) % kWarpSize; }

/// Tells the compiler that all lanes have the same value. Branches on it then cannot diverge, and
/// what follows from it stays in uniform registers.
FOVEAL_DEVICE int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

/// `lane_index`, read where it stands. What follows from it is then not worked out before a loop,
/// only to be spilled around it. That pays in Hopper's warp-specialized kernels, which have no
/// register to spare. The portable ones are up to 3% faster with the hoisting.
FOVEAL_DEVICE int lane_register() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  int lane;

  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < kWarpSize);
  return lane;
#else
  return lane_index();
#endif
}

FOVEAL_DEVICE int warp_index() { return uniform(static_cast<int>(threadIdx.x) / kWarpSize); }

/// Programmatic dependent launch: lets the stream's next kernel start to set itself up. Only a
/// kernel that follows one of our own may call this before `await_previous_kernel`. Otherwise a
/// foreign kernel behind us could start while a foreign one ahead of us still writes.
FOVEAL_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Waits for the stream's work before this kernel, and then admits the next.
FOVEAL_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  admit_next_kernel();
}

FOVEAL_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Brings a kernel's arguments into the constant cache, with `warps` warps taking a line each. Read
/// as they are needed, their lines would miss one after another while nothing else can start.
template <class Arguments>
FOVEAL_DEVICE void prefetch_arguments(const Arguments& arguments, int warp, int warps) {
  constexpr int kLineWords = 16;
  uint32_t mixed = 0;
  for (int at = warp * kLineWords; at < sizeof(Arguments) / 4; at += warps * kLineWords) {
    mixed ^= reinterpret_cast<const uint32_t*>(&arguments)[at];
  }
  // A harmless use, which keeps the loads.
  if (mixed == 1) __nanosleep(0);
}

FOVEAL_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Closes a group of this thread's cp.async copies.
FOVEAL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all but this thread's latest `Pending` commits.
template <int Pending>
FOVEAL_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

FOVEAL_DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

FOVEAL_DEVICE float fast_log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

FOVEAL_DEVICE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// Two floats as adjacent 16-bit elements.
template <class T>
FOVEAL_DEVICE uint32_t pack(float first, float second) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  }
  return pair;
}

template <class T>
FOVEAL_DEVICE float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, Half>) {
    return __half22float2(same_bits<__half2>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
  }
}

/// Four 8x8 matrices of 16-bit elements. Lane `n` gives the address of row `n % 8` of matrix `n /
/// 8`.
FOVEAL_DEVICE void load_matrices(uint32_t* to, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address)
               : "memory");
}

/// As `load_matrices`, with each matrix transposed.
FOVEAL_DEVICE void load_transposed(uint32_t* to, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row_address)
               : "memory");
}

}  // namespace foveal::cuda
