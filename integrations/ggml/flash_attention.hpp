// ggml's FLASH_ATTN_EXT as calls of Foveal, on the tensors where they lie.
#pragma once

#include <ggml.h>

#include "mask.hpp"

namespace foveal::ggml {

/// Whether this FLASH_ATTN_EXT has only operands and parameters that `compute` knows.
bool is_served(const ggml_tensor& node);

void compute(const ggml_tensor& node, MaskReader& masks, ThreadPool& threads);

}  // namespace foveal::ggml
