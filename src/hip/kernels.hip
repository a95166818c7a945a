// The shared kernels as a code object for one AMD GPU. shader/families.hpp lists the same shapes.
#include "hip/matrix.hpp"
#include "shader/kernels/attention.h"
#include "shader/kernels/cache.h"
#include "shader/kernels/sum.h"

#define FOVEAL_KERNEL(name, Arguments, ...)                \
  FOVEAL_HIP_KERNEL(name, kernels::Arguments, a) {         \
    using namespace foveal::hip;                           \
    const kernels::Thread t{a.first_group + group_index(), \
                            thread_index(),                \
                            thread_count(),                \
                            wave_index(),                  \
                            lane_index(),                  \
                            shared_memory()};              \
    kernels::__VA_ARGS__;                                  \
  }

#define FOVEAL_ATTEND(name, T, width) \
  FOVEAL_KERNEL(name, Attention, attend<T, T, width>(a, a.features, t))

FOVEAL_ATTEND(attend_f16_64, kernels::half, 64)
FOVEAL_ATTEND(attend_f16_128, kernels::half, 128)
FOVEAL_ATTEND(attend_f16_any, kernels::half, kernels::kAnyWidth)
FOVEAL_ATTEND(attend_bf16_64, kernels::bfloat, 64)
FOVEAL_ATTEND(attend_bf16_128, kernels::bfloat, 128)
FOVEAL_ATTEND(attend_bf16_any, kernels::bfloat, kernels::kAnyWidth)
FOVEAL_ATTEND(attend_f32_any, float, kernels::kAnyWidth)
#ifdef __GFX9__
FOVEAL_ATTEND(attend_f16_256, kernels::half, 256)
FOVEAL_ATTEND(attend_bf16_256, kernels::bfloat, 256)
FOVEAL_ATTEND(attend_f32_64, float, 64)
FOVEAL_ATTEND(attend_f32_128, float, 128)
#endif

FOVEAL_KERNEL(finish_rows, Attention, finish(a, a.features, t))
FOVEAL_KERNEL(search_faults, Attention, find_faults(a, a.features, t))
FOVEAL_KERNEL(merge_rows, Merge, merge(a, t))
FOVEAL_KERNEL(convert_rows, Convert, convert(a, t))
FOVEAL_KERNEL(clear_scales, Convert, clear_scales(a, t))
FOVEAL_KERNEL(measure_scales, Convert, measure_scales(a, t))
FOVEAL_KERNEL(fit_scales, Convert, fit_scales(a, t))
FOVEAL_KERNEL(append_rows, Append, append(a, t))
FOVEAL_KERNEL(sum_rows, Sum, sum(a, t))
