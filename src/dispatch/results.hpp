// The outputs that candidates write in place of the caller's, and whether two of them agree.
#pragma once

#include "dispatch/staging.hpp"

namespace foveal::tuning {

/// Some of the values in each output.
using Sample = std::vector<std::vector<float>>;

/// All that the tuner has to know of an operation.
class Outputs {
 public:
  virtual ~Outputs() = default;

  /// The problem to measure, writing here.
  [[nodiscard]] virtual const Problem& problem() const = 0;
  /// Fills the outputs with NaN, so that a candidate cannot pass on the last one's result.
  virtual void poison() const = 0;
  [[nodiscard]] virtual Sample sample() const = 0;
  /// The relative L2 distance that the roundings of two right results stay within.
  [[nodiscard]] virtual double tolerance() const = 0;
};

bool agree(const Sample& got, const Sample& expected, double tolerance);

class AttentionOutputs final : public Outputs {
 public:
  /// `call` has its inputs on the device of `staging`.
  AttentionOutputs(const Call& call, Staging& staging, const Context& context);

  [[nodiscard]] const Problem& problem() const override { return p_; }
  void poison() const override;
  /// Rows of the output, dequantized, and their log-sum-exps if the call asks for those.
  [[nodiscard]] Sample sample() const override;
  [[nodiscard]] double tolerance() const override;

 private:
  Call call_;
  Problem p_;
  const Backend* backend_;
  const Context* context_;
};

}  // namespace foveal::tuning
