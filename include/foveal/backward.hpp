#pragma once

#include "foveal/attention.hpp"

namespace foveal {

/// A loss's gradients with respect to the arrays of a call. Each has the shape of its array.
/// docs/guide/training.md defines them.
struct Gradients {
  /// Read. It has the output's dtype.
  Tensor out{};
  /// Read, in f32. Absent is zero.
  std::optional<Tensor> lse{};

  /// Written, each in its array's dtype.
  Tensor q{};
  Tensor k{};
  Tensor v{};
  /// Written if given, in f32.
  std::optional<Tensor> bias{};
  std::optional<Tensor> sinks{};
};

/// The backward pass of `call`, whose `out` and `lse` hold what `attention` wrote. `call.route`
/// can force a backward route.
FOVEAL_API void attention_backward(const Call& call, const Gradients& gradients,
                                   const Context& context = {});

/// The same in float64, for checking: host arrays in, f64 gradients out. It does without
/// `call.out` and `call.lse`.
FOVEAL_API void reference_backward(const Call& call, const Gradients& gradients,
                                   const Context& context = {});

/// As for `attention`.
FOVEAL_API std::size_t backward_workspace_bytes(const Call& call, const Gradients& gradients,
                                                const Context& context = {});
FOVEAL_API Explanation explain_backward(const Call& call, const Gradients& gradients,
                                        const Context& context = {});

}  // namespace foveal
