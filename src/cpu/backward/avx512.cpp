#include <hwy/detect_compiler_arch.h>

#if HWY_ARCH_X86_64
#define HWY_BASELINE_TARGETS HWY_AVX3
#include "cpu/backward/kernel.hpp"

const foveal::cpu::backward::Kernel foveal::cpu::backward::kAvx512Kernel =
    HWY_NAMESPACE::run_region;
#endif
