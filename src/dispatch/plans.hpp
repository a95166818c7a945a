#pragma once

#include "dispatch/planner.hpp"

namespace foveal {

/// What the tuner chooses from: the untuned plan, then every other variant of the routes that have
/// its evidence, those of the cheapest route first.
std::vector<Plan> every_plan(const Problem& problem, std::string_view forced_route,
                             const Context& context);

}  // namespace foveal
