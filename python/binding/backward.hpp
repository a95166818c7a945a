#pragma once

#include "options.hpp"

namespace foveal::python {

/// Whose backward pass it is. Autograd's has the options of the forward pass as they were. So has
/// SDPA's, where all arrays but `lse` have their heads before their tokens.
enum class Caller { library, reference, autograd, sdpa };

/// A backward pass, with its arguments read and its results allocated.
class BackwardRequest {
 public:
  /// `given` is (out, lse, d_out, d_lse, bias_gradient, sinks_gradient).
  BackwardRequest(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options,
                  const nb::tuple& given, Caller caller);

  /// The gradients of q, k, v, the bias and the sinks. One that is not asked for is None.
  nb::tuple compute();

  Request forward;

 private:
  Caller caller_;
  Gradients gradients_;
  std::array<Result, 5> results_;
};

/// Throws if the call's backward pass would be refused.
void plan_backward(Call call, bool bias_gradient);

void define_backward(nb::module_& module);

}  // namespace foveal::python
