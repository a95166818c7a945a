// What a kernel needs of an AMD GPU, from clang's builtins alone. So device code compiles without
// ROCm's headers and libraries, and a software model has only the builtins to supply.
#pragma once

#include <stddef.h>

#ifdef __HIP__
#define __host__ __attribute__((host))
#define __device__ __attribute__((__device__))
#define __forceinline__ inline __attribute__((always_inline))
#define FOVEAL_INLINE __device__ __forceinline__
#define FOVEAL_UNROLL _Pragma("unroll")
#define FOVEAL_ROLLED _Pragma("nounroll")
/// A kernel has one argument, at most 256 threads and a grid of one dimension.
#define FOVEAL_HIP_KERNEL(name, Arguments, arguments)                                \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, 256))) void name( \
      const Arguments arguments)

/// Has a value computed by here, and nothing computed from it before here.
#define FOVEAL_PIN(x) asm volatile("" : "+v"(x))
/// The same for a value that all lanes share.
#define FOVEAL_PIN_UNIFORM(x) asm volatile("" : "+s"(x))
/// Keeps later loads from being scheduled earlier, where they would take too many registers.
#define FOVEAL_IN_ORDER() __builtin_amdgcn_sched_barrier(0)

extern __attribute__((shared, aligned(16))) char foveal_shared_memory[];

/// For the headers of the core.
FOVEAL_INLINE void* memcpy(void* to, const void* from, size_t bytes) {
  return __builtin_memcpy(to, from, bytes);
}
#endif

namespace foveal::hip {

/// HIP runs RDNA in waves of 32 and CDNA in waves of 64.
#if defined(__GFX11__) || defined(__GFX12__)
inline constexpr int kLanes = 32;
#else
inline constexpr int kLanes = 64;
#endif

FOVEAL_INLINE int thread_index() { return static_cast<int>(__builtin_amdgcn_workitem_id_x()); }
FOVEAL_INLINE int thread_count() { return __builtin_amdgcn_workgroup_size_x(); }
FOVEAL_INLINE int group_index() { return static_cast<int>(__builtin_amdgcn_workgroup_id_x()); }
FOVEAL_INLINE int lane_index() { return thread_index() % kLanes; }
/// In a scalar register, so that branches on it are known to be uniform.
FOVEAL_INLINE int wave_index() { return __builtin_amdgcn_readfirstlane(thread_index() / kLanes); }
FOVEAL_INLINE char* shared_memory() { return foveal_shared_memory; }

FOVEAL_INLINE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

/// `x` of the lane whose index differs in the bits of `mask`. `T` has four bytes.
template <class T>
FOVEAL_INLINE T shuffle_xor(T x, int mask) {
  const int bits = __builtin_bit_cast(int, x);
#if defined(__GFX11__) || defined(__GFX12__)
  // The halves of a wave swap without a trip through the LDS.
  if (mask == 16) {
    return __builtin_bit_cast(
        T, __builtin_amdgcn_permlanex16(bits, bits, 0x76543210U, 0xFEDCBA98U, false, false));
  }
#endif
  return __builtin_bit_cast(T, __builtin_amdgcn_ds_bpermute((lane_index() ^ mask) * 4, bits));
}

FOVEAL_INLINE bool any(bool condition) {
#if defined(__GFX11__) || defined(__GFX12__)
  return __builtin_amdgcn_ballot_w32(condition) != 0;
#else
  return __builtin_amdgcn_ballot_w64(condition) != 0;
#endif
}

FOVEAL_INLINE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
FOVEAL_INLINE float log2(float x) { return __builtin_amdgcn_logf(x); }
FOVEAL_INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
FOVEAL_INLINE float fmax(float a, float b) { return __builtin_fmaxf(a, b); }
FOVEAL_INLINE float fabs(float x) { return __builtin_fabsf(x); }

}  // namespace foveal::hip
