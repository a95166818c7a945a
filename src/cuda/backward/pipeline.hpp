// The kernels of one backward pass in their order, and the workspace that they share.
#pragma once

#include "cuda/backward/kernel.hpp"

namespace foveal::cuda::backward {

/// What a route has chosen for a problem.
struct Kernels {
  /// Its tiles own keys. It computes dQ as well, unless `over_queries` has a function.
  Kernel over_keys;
  Kernel over_queries{};
  Kernel for_bias;
  /// The portable kernel for general scores, which can keep a NaN from what it is hidden from.
  Kernel careful;
};

class Pipeline {
 public:
  Pipeline(const BackwardProblem& p, const Kernels& kernels, int parts, Arena& arena);

  void queue(const Context& context) const;

 private:
  void lay_out_rows(Arena& arena);
  void lay_out_sums(Arena& arena);
  void queue_kernel(const Kernel& kernel, const Job& job, int blocks, const Context& context) const;
  void queue_tiles(const Kernel& kernel, const Deal& deal, bool is_careful, const Context&) const;

  Kernels kernels_;
  bool has_scores_;
  Job job_;
  Deal over_keys_;
  Deal over_queries_;
  Deal careful_;
  BiasSum bias_sum_;
};

}  // namespace foveal::cuda::backward
