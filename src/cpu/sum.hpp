#pragma once

#include "core/sum_problem.hpp"
#include "foveal/context.hpp"

namespace foveal::cpu {

void sum(const SumProblem& p, const Context& context);

}  // namespace foveal::cpu
