// The shared kernels as a code object for one AMD GPU. simt/families.hpp lists the same shapes.
#include "hip/matrix.hpp"
#include "simt/kernels/attention.h"
#include "simt/kernels/cache.h"
#include "simt/kernels/sum.h"

#define FOVEAL_KERNEL(name, Arguments, ...)               \
  FOVEAL_HIP_KERNEL(name, shader::Arguments, a) {         \
    using namespace foveal::hip;                          \
    const shader::Thread t{a.first_group + group_index(), \
                           thread_index(),                \
                           thread_count(),                \
                           wave_index(),                  \
                           lane_index(),                  \
                           shared_memory()};              \
    shader::__VA_ARGS__;                                  \
  }

#define FOVEAL_ATTEND(name, T, width) \
  FOVEAL_KERNEL(name, Attention, attend<T, T, width>(a, a.features, t))

FOVEAL_ATTEND(attend_f16_64, shader::half, 64)
FOVEAL_ATTEND(attend_f16_128, shader::half, 128)
FOVEAL_ATTEND(attend_f16_any, shader::half, shader::kAnyWidth)
FOVEAL_ATTEND(attend_bf16_64, shader::bfloat, 64)
FOVEAL_ATTEND(attend_bf16_128, shader::bfloat, 128)
FOVEAL_ATTEND(attend_bf16_any, shader::bfloat, shader::kAnyWidth)
FOVEAL_ATTEND(attend_f32_any, float, shader::kAnyWidth)
#ifdef __gfx942__
FOVEAL_ATTEND(attend_f16_256, shader::half, 256)
FOVEAL_ATTEND(attend_bf16_256, shader::bfloat, 256)
FOVEAL_ATTEND(attend_f32_64, float, 64)
FOVEAL_ATTEND(attend_f32_128, float, 128)
#endif

FOVEAL_KERNEL(finish_rows, Attention, finish(a, a.features, t))
FOVEAL_KERNEL(merge_rows, Merge, merge(a, t))
FOVEAL_KERNEL(convert_rows, Convert, convert(a, t))
FOVEAL_KERNEL(clear_scales, Convert, clear_scales(a, t))
FOVEAL_KERNEL(measure_scales, Convert, measure_scales(a, t))
FOVEAL_KERNEL(fit_scales, Convert, fit_scales(a, t))
FOVEAL_KERNEL(append_rows, Append, append(a, t))
FOVEAL_KERNEL(sum_rows, Sum, sum(a, t))
