#pragma once

#include "core/cache_problem.hpp"

namespace foveal {

/// Refuses an append whose new tokens would land on one another, or on tokens that a sequence of
/// the call holds. Its index arrays are in host memory, and in range.
void expect_free_slots(const AppendProblem& p);

}  // namespace foveal
