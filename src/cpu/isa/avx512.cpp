#include <hwy/detect_compiler_arch.h>

#if HWY_ARCH_X86_64
#define HWY_BASELINE_TARGETS HWY_AVX3
#include "cpu/kernels/all.hpp"

const foveal::cpu::Kernels foveal::cpu::kAvx512Kernels = HWY_NAMESPACE::kKernels;

#ifdef FOVEAL_X86_UNITS
#include "cpu/kernels/dot_unit.hpp"
#include "cpu/kernels/pipeline.hpp"
#include "cpu/kernels/tile_unit.hpp"

namespace foveal::cpu {

using namespace HWY_NAMESPACE;

template <int Terms>
constexpr AttentionKernel kOnTiles = prefill<PipelinedEngine<Bf16Products<TileUnit, Terms>>>;

const UnitKernels kUnitKernels{.dot = prefill<DotEngine>,
                               .tiles = {kOnTiles<1>, kOnTiles<2>, kOnTiles<3>}};

}  // namespace foveal::cpu
#endif
#endif
