// The standard Attention as its ONNX function computes it: unfused, in any float dtype, and with
// the broadcasting of the function's own operators. A runtime that has no kernel for a node runs
// that function, so this serves such a node where the fused call cannot.
#pragma once

#include <string_view>

#include "foveal/onnx_host.hpp"
#include "onnx/operands.hpp"

namespace foveal::onnx {

/// The values of `qk_matmul_output_mode`.
enum Stage { kScaled, kCapped, kMasked, kNormalized };

/// `operands` need not have passed their own `check`.
Outputs function_layouts(const Attention& node, const Operands& operands);

/// `outputs.output` is [b, s, heads, dv]. `why` the call is not fused is for a trace.
void run_function(const Attention& node, const Operands& operands, const Outputs& outputs,
                  std::string_view why, const Context& context);

/// Copies a mask into one of the same shape and another float dtype.
void cast_mask(const Tensor& from, const Tensor& to);

}  // namespace foveal::onnx
