// The outputs that candidates write in place of the caller's, and whether two of them agree.
#pragma once

#include "dispatch/staging.hpp"

namespace foveal::tuning {

/// Some rows of a call's output, dequantized, and their log-sum-exps if it asks for those.
struct Sample {
  std::vector<float> out;
  std::vector<float> lse;
};

class Results {
 public:
  /// `call` has its inputs on the device of `staging`.
  Results(const Call& call, Staging& staging, const Context& context);

  /// The call, writing here.
  [[nodiscard]] const Call& call() const { return call_; }

  /// Fills the outputs with NaN, so that a candidate cannot pass on the last one's result.
  void poison() const;
  [[nodiscard]] Sample sample() const;
  /// Whether they differ by no more than the roundings of two right results.
  [[nodiscard]] bool agree(const Sample& got, const Sample& expected) const;

 private:
  Call call_;
  Problem p_;
  const Backend* backend_;
  const Context* context_;
};

}  // namespace foveal::tuning
