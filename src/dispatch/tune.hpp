#pragma once

#include "dispatch/planner.hpp"
#include "dispatch/results.hpp"
#include "foveal/tuning.hpp"

namespace foveal::tuning {

/// Races plans for the problem of `outputs`, and stores nothing. The first is the incumbent.
Tuning race_plans(std::span<const Plan> plans, const Outputs& outputs, const Context& context,
                  const TuneOptions& options);

/// Races every plan that the routes offer, and stores the winner.
Tuning tune_routes(std::span<const Route> routes, const Outputs& outputs,
                   std::string_view forced_route, const Context& context,
                   const TuneOptions& options);

}  // namespace foveal::tuning
