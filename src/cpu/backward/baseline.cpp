#include "cpu/isa/baseline.hpp"
// The line above comes first.
#include "cpu/backward/kernel.hpp"

const foveal::cpu::backward::Kernel foveal::cpu::backward::kBaselineKernel =
    HWY_NAMESPACE::run_region;
