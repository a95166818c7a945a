#include "cpu/isa/baseline.hpp"
// The line above comes first.
#include "cpu/kernels/all.hpp"

const foveal::cpu::Kernels foveal::cpu::kBaselineKernels = HWY_NAMESPACE::kKernels;
