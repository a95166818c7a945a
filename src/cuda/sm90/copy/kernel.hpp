#pragma once

#include "core/backend.hpp"

namespace foveal::cuda::sm90 {

/// Queues the copy of the keys and values that a call can see into those of `dense`, which are
/// contiguous and have the queries' type. Scales that `dense` does not keep are applied.
void copy_cache(const Problem& p, const Problem& dense, const Context& context);

}  // namespace foveal::cuda::sm90
