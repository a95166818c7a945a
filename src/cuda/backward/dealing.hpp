// How a kernel's tiles are dealt to its thread blocks.
#pragma once

#include "cuda/backward/kernel.hpp"

namespace foveal::cuda::backward {

/// The thread blocks that run at a time.
int workers_for(const Problem& p, const Kernel& kernel);

/// How many parts of the queries are estimated fastest for a kernel over keys.
int best_parts(const Problem& p, const Kernel& kernel);

/// Without its arrays.
Deal deal_for(const Problem& p, const Kernel& kernel, bool owns_keys, int parts);

}  // namespace foveal::cuda::backward
