#pragma once

#include "core/mask_blocks.hpp"
#include "foveal/block_mask.hpp"

namespace foveal {

/// Checks a mask's sizes against its arrays, which are on `device` like `anchor`. Its heads are
/// still those of `blocks`.
MaskBlocks read_block_mask(const BlockMask& mask, Device device, std::string_view anchor);

}  // namespace foveal
