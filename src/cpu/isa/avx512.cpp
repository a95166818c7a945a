#include <hwy/detect_compiler_arch.h>

#if HWY_ARCH_X86_64
#define HWY_BASELINE_TARGETS HWY_AVX3
#include "cpu/kernels/all.hpp"

const foveal::cpu::Kernels foveal::cpu::kAvx512Kernels = HWY_NAMESPACE::kKernels;

#ifdef FOVEAL_X86_UNITS
#include "cpu/kernels/x86_units.hpp"

namespace foveal::cpu {

using HWY_NAMESPACE::Bf16Products;
using HWY_NAMESPACE::prefill;

const UnitKernels kUnitKernels{.dot = prefill<Bf16Products<HWY_NAMESPACE::DotUnit, 1>>,
                               .tiles = prefill<Bf16Products<HWY_NAMESPACE::TileUnit, 1>>,
                               .split_tiles = prefill<Bf16Products<HWY_NAMESPACE::TileUnit, 2>>};

}  // namespace foveal::cpu
#endif
#endif
