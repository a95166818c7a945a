#pragma once

#include <vector>

#include "core/backward.hpp"

namespace foveal {

class InterruptCheck;

struct ExactGradient {
  /// Row-major.
  std::vector<double> values;
  int width = 1;
  /// For each row of `width` values: the square of the L2 error that rounding its terms can cause.
  std::vector<double> squared_noise;
};

struct ExactGradients {
  ExactGradient q;
  ExactGradient k;
  ExactGradient v;
  ExactGradient bias;
  ExactGradient sinks;

  /// In the order of `for_each_written`.
  [[nodiscard]] std::vector<const ExactGradient*> written(const BackwardProblem& p) const;
};

/// The backward pass in float64. `rounding` is the relative error of the output and of each term,
/// for the noise.
ExactGradients differentiate_exactly(const BackwardProblem& p, double rounding = 0,
                                     InterruptCheck* interrupt = nullptr);

/// The element with this number in row-major order.
std::byte* element_of(const Tensor& t, int64_t number);

}  // namespace foveal
