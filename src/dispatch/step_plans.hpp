#pragma once

#include "dispatch/planner.hpp"

namespace foveal {

/// The plan that the context's step has kept from an earlier call of the same kind, or a new one.
Plan plan_in_step(const Call& call, const Problem& problem, const Context& context);

}  // namespace foveal
