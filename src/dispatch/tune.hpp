#pragma once

#include "dispatch/planner.hpp"
#include "dispatch/results.hpp"
#include "foveal/tuning.hpp"

namespace foveal::tuning {

/// Races plans for the call of `results`, and stores nothing. The first is the incumbent.
Tuning race_plans(std::span<const Plan> plans, const Results& results, const Context& context,
                  const TuneOptions& options);

}  // namespace foveal::tuning
