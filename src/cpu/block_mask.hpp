#pragma once

#include "core/backend.hpp"

namespace foveal::cpu {

void make_block_mask(const BlockMaskProblem& p, const Context& context);

}  // namespace foveal::cpu
