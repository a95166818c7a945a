#include "cpu/isa/baseline.hpp"
// The line above comes first.
#include "cpu/kernels/all.hpp"

const foveal::cpu::Kernels foveal::cpu::kBaselineKernels = HWY_NAMESPACE::kKernels;

#if HWY_ARCH_ARM_A64
#include "cpu/kernels/dot_unit.hpp"

const foveal::cpu::UnitKernels foveal::cpu::kUnitKernels{
    .dot = HWY_NAMESPACE::prefill<HWY_NAMESPACE::DotEngine>};
#endif
