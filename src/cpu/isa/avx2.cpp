#include <hwy/detect_compiler_arch.h>

#if HWY_ARCH_X86_64
#define HWY_BASELINE_TARGETS HWY_AVX2
#include "cpu/kernels/all.hpp"

const foveal::cpu::Kernels foveal::cpu::kAvx2Kernels = HWY_NAMESPACE::kKernels;
#endif
