// Which configurations can run a problem, and how fast.
#pragma once

#include "cuda/sm80/layout.hpp"

namespace foveal::cuda::sm80 {

enum class Family { prefill, decode, short_sequences };

/// Null if this build leaves the shape out.
const void* kernel_for(const Problem& p, int shape);

/// The configurations that a family weighs against each other. Under `batch_invariant` they all
/// give the same bits.
std::vector<WorkerConfig> configs_for(const Problem& p, Family family);

int workers_per_block(const Problem& p, const WorkerConfig& config, Family family);

TileShape tile_shape(const Problem& p, const WorkerConfig& config, Family family);

}  // namespace foveal::cuda::sm80
