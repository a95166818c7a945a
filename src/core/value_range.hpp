// Whether values fit a format under scales that are not fitted to them. Those that would saturate
// or underflow are refused with a `RangeError`. Values in device memory cannot be read, so there
// only nvfp4 without a global scale is refused.
#pragma once

#include "core/cache_problem.hpp"

namespace foveal {

void expect_keys_in_range(const AppendProblem& p);
void expect_values_in_range(const AppendProblem& p);

/// For `quantize`.
void expect_in_range(const ConvertProblem& p);

}  // namespace foveal
