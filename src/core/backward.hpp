// A validated backward pass in the form that routes read.
#pragma once

#include "core/features.hpp"
#include "core/validate.hpp"
#include "foveal/backward.hpp"

namespace foveal {

/// The features that gradients are defined for. Dropout has them too, and goes with these only.
inline constexpr Features kDifferentiable = kMasksAndScores | kBlockMask |
                                            (kRaggedBatches - Features{Feature::page_table}) |
                                            kBatchInvariance;

/// Its `out` and `lse` are read. A route writes every element of the gradients, also those that no
/// query reaches, and so is launched even without queries.
struct BackwardProblem : Problem {
  Rows d_out;
  View<3> d_lse;

  Rows d_q;
  Rows d_k;
  Rows d_v;
  /// Its stride is zero along the axes that it is summed over.
  View<4> d_bias;
  int bias_shape[4] = {};
  View<1> d_sinks;
};

/// For the functions of a backward route.
inline const BackwardProblem& as_backward(const Problem& p) {
  return static_cast<const BackwardProblem&>(p);
}

/// Whether an f32 `lse` is too coarse to give the probabilities back, so that its row is summed
/// again. Under a bias of -1e9 it has lost the row sum altogether.
FOVEAL_SHARED bool is_coarse_lse(float lse, DType dtype) {
  const float most = dtype == DType::f32 ? 32 : 512;
  return lse != -kInfinity && (lse > most || lse < -most);
}

/// An `lse` that exceeds a row's own by more than its rounding has been merged with other keys'.
FOVEAL_SHARED bool has_further_keys(double lse, double own_lse) {
  return !(lse - own_lse <= 0x1p-22 * (lse < 0 ? -lse : lse));
}

/// With `Precision::f64` the gradients are the reference's, which ignores `out` and `lse`.
BackwardProblem validate(const Call& call, const Gradients& gradients,
                         Precision precision = Precision::native);

/// Calls `visit(name, tensor)` on each array of `Gradients`, const or not, that is written.
template <class AnyGradients, class Visit>
void for_each_written(AnyGradients& gradients, Visit visit) {
  visit("q's gradient", gradients.q);
  visit("k's gradient", gradients.k);
  visit("v's gradient", gradients.v);
  if (gradients.bias) visit("bias's gradient", *gradients.bias);
  if (gradients.sinks) visit("sinks' gradient", *gradients.sinks);
}

}  // namespace foveal
