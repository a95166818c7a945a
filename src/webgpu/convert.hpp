// quantize, dequantize, append and an output's last pass.
#pragma once

#include "core/cache_problem.hpp"

namespace foveal::webgpu {

void convert(const ConvertProblem& p);
void append(const AppendProblem& p);

}  // namespace foveal::webgpu
