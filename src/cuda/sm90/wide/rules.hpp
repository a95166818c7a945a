// Which calls a wide kernel takes, and how it reads them. Blackwell's follows the same rules.
#pragma once

#include "cuda/sm90/arguments.hpp"

namespace foveal::cuda::sm90::wide {

Refusal beyond_limits(const Problem& p);

/// Whether keys are fetched a row at a time, and not by TMA.
bool gathers(const Problem& p);

/// `shares_values`, in both segments and with the scales.
bool shares_all_values(const Problem& p);

/// With listed keys, the scheduler deals out the places in each query's list as if they were keys,
/// and packed queries as if they were one sequence. It goes with `TileShape::has_equal_tiles`.
Problem as_scheduled(Problem p);

/// For `Route::transforms_output`.
bool transforms_output(const Problem& p);

/// A gathering kernel needs no maps of the keys, whose format TMA may not know.
Arguments describe_for_gathering(const Problem& p, const Schedule& schedule);

}  // namespace foveal::cuda::sm90::wide
