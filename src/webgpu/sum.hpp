// Copies and sums of whole arrays.
#pragma once

#include "core/sum_problem.hpp"

namespace foveal::webgpu {

void sum(const SumProblem& p);

}  // namespace foveal::webgpu
