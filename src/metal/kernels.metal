// The Metal library, in Metal 3.1. It is compiled on the user's machine, with fast math off.
#ifdef __METAL_VERSION__
#include <metal_simdgroup_matrix>
#include <metal_stdlib>

// Even without fast math Metal fuses products with sums, which would change the bytes of a cache.
#pragma METAL fp contract(off)

#define FOVEAL_INLINE inline __attribute__((always_inline))
#define FOVEAL_UNROLL _Pragma("clang loop unroll(full)")
#define FOVEAL_ROLLED _Pragma("clang loop unroll(disable)")
#define FOVEAL_PIN(x)
#define FOVEAL_PIN_UNIFORM(x)
#define FOVEAL_IN_ORDER() (void)0
#define FOVEAL_AT_MOST_256_THREADS [[max_total_threads_per_threadgroup(256)]]
#define FOVEAL_FIRST_MEMORY [[threadgroup(0)]]
#endif

// All that the shared kernels take from the standard library. hip/dialect.hpp has the same list.
namespace kernels {
using metal::atomic_exchange_explicit;
using metal::atomic_fetch_max_explicit;
using metal::atomic_uint;
using metal::exp2;
using metal::fabs;
using metal::fma;
using metal::fmax;
using metal::is_same;
using metal::log2;
using metal::mem_flags;
using metal::memory_order_relaxed;
using metal::simd_any;
using metal::simd_broadcast_first;
using metal::simd_shuffle_xor;
using metal::threadgroup_barrier;
}  // namespace kernels

#include "metal/matrix.h"
#include "shader/kernels/attention.h"
#include "shader/kernels/cache.h"
#include "shader/kernels/sum.h"

// The words of `Features`, in order.
constant uint kOptions [[function_constant(0)]];
constant uint kHeadSize [[function_constant(1)]];
constant uint kValueSize [[function_constant(2)]];
constant uint kQueryReading [[function_constant(3)]];
constant uint kKeyReading [[function_constant(4)]];
constant uint kValueReading [[function_constant(5)]];

FOVEAL_INLINE kernels::Features features() {
  using kernels::Format;
  return {kOptions,
          int(kHeadSize),
          int(kValueSize),
          Format(int(kQueryReading)),
          Format(int(kKeyReading)),
          Format(int(kValueReading))};
}

#define FOVEAL_KERNEL(name, Arguments, ...)                                                       \
  FOVEAL_AT_MOST_256_THREADS kernel void name(                                                    \
      const constant kernels::Arguments& a [[buffer(0)]],                                         \
      threadgroup uint4* memory FOVEAL_FIRST_MEMORY, uint group [[threadgroup_position_in_grid]], \
      uint count [[threads_per_threadgroup]], uint simdgroup [[simdgroup_index_in_threadgroup]],  \
      uint lane [[thread_index_in_simdgroup]]) {                                                  \
    const kernels::Thread t = {a.first_group + int(group),                                        \
                               int(simdgroup * 32 + lane),                                        \
                               int(count),                                                        \
                               int(simdgroup),                                                    \
                               int(lane),                                                         \
                               reinterpret_cast<kernels::Shared>(memory)};                        \
    kernels::__VA_ARGS__;                                                                         \
  }

#define FOVEAL_ATTEND(name, Q, T, width) \
  FOVEAL_KERNEL(name, Attention, attend<Q, T, width>(a, features(), t))

FOVEAL_ATTEND(attend_f16_64, half, half, 64)
FOVEAL_ATTEND(attend_f16_128, half, half, 128)
FOVEAL_ATTEND(attend_f16_256, half, half, 256)
FOVEAL_ATTEND(attend_f16_any, half, half, kernels::kAnyWidth)
FOVEAL_ATTEND(attend_bf16_64, bfloat, bfloat, 64)
FOVEAL_ATTEND(attend_bf16_128, bfloat, bfloat, 128)
FOVEAL_ATTEND(attend_bf16_256, bfloat, bfloat, 256)
FOVEAL_ATTEND(attend_bf16_any, bfloat, bfloat, kernels::kAnyWidth)
FOVEAL_ATTEND(attend_f32_64, float, float, 64)
FOVEAL_ATTEND(attend_f32_128, float, float, 128)
FOVEAL_ATTEND(attend_f32_256, float, float, 256)
FOVEAL_ATTEND(attend_f32_any, float, float, kernels::kAnyWidth)
FOVEAL_ATTEND(attend_mixed_64, float, half, 64)
FOVEAL_ATTEND(attend_mixed_128, float, half, 128)
FOVEAL_ATTEND(attend_mixed_256, float, half, 256)
FOVEAL_ATTEND(attend_mixed_any, float, half, kernels::kAnyWidth)

FOVEAL_KERNEL(finish_rows, Attention, finish(a, features(), t))
FOVEAL_KERNEL(search_faults, Attention, find_faults(a, features(), t))
FOVEAL_KERNEL(merge_rows, Merge, merge(a, t))
FOVEAL_KERNEL(convert_rows, Convert, convert(a, t))
FOVEAL_KERNEL(clear_scales, Convert, clear_scales(a, t))
FOVEAL_KERNEL(measure_scales, Convert, measure_scales(a, t))
FOVEAL_KERNEL(fit_scales, Convert, fit_scales(a, t))
FOVEAL_KERNEL(append_rows, Append, append(a, t))
FOVEAL_KERNEL(sum_rows, Sum, sum(a, t))
