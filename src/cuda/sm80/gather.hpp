#pragma once

#include "core/backend.hpp"

namespace foveal::cuda::sm80 {

/// Queues the attention of a problem that has `indices`.
void launch_gather(const Problem& p, const Context& context);

}  // namespace foveal::cuda::sm80
