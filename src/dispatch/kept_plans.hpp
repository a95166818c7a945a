#pragma once

#include "dispatch/planner.hpp"

namespace foveal {

/// The plan of an earlier call of the same kind, or a new one. A step keeps its calls' plans, and a
/// thread those of its other calls on CUDA.
Plan kept_plan(const Call& call, const Problem& problem, const Context& context);

}  // namespace foveal
