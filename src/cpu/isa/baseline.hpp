// Chooses what every CPU of the architecture has. Include it before the kernels.
#pragma once

#include <hwy/detect_compiler_arch.h>

#if HWY_ARCH_X86_64
#define HWY_BASELINE_TARGETS HWY_SSSE3
#elif HWY_ARCH_ARM_A64
#define HWY_BASELINE_TARGETS HWY_NEON
#else
#define HWY_BROKEN_EMU128 0
#define HWY_BASELINE_TARGETS HWY_EMU128
#endif
