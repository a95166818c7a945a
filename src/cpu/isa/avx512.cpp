#include <hwy/detect_compiler_arch.h>

#if HWY_ARCH_X86_64
#define HWY_BASELINE_TARGETS HWY_AVX3
#include "cpu/kernels/all.hpp"

const foveal::cpu::Kernels foveal::cpu::kAvx512Kernels = HWY_NAMESPACE::kKernels;
#endif
