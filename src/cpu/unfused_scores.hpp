// The matrix of scores, which no fused kernel ever holds. ONNX's operators can ask for it.
#pragma once

#include "core/portable.hpp"
#include "foveal/attention.hpp"

namespace foveal::cpu {

/// What the matrix holds.
struct ScoreOutput {
  /// The softmax's probabilities, and not its scores.
  bool is_normalized = false;
  /// The score that stands for a key which the query does not see.
  float hidden = -kInfinity;
};

/// Writes the [b, h, sq, keys] scores of a call on the host.
void write_scores(const Call& call, ScoreOutput what, const Tensor& out, const Context& context);

}  // namespace foveal::cpu
