// A compiled backward kernel, as the host knows it.
#pragma once

#include "cuda/backward/bias_sum.hpp"
#include "cuda/runtime/runtime.hpp"

namespace foveal::cuda::backward {

struct Arguments {
  Job job;
  BiasSum bias_sum;
};

struct Kernel {
  const void* function = nullptr;
  int threads = 0;
  int shared_bytes = 0;
  /// Of a step.
  int queries = 0;
  int keys = 0;
  /// Of each gradient in a tile.
  int channels = 0;
  Scores scores = Scores::general;
  int blocks_per_multiprocessor = 1;
  /// Whether its thread blocks draw tickets. Otherwise a block's number is its ticket.
  bool is_persistent = true;
  int cluster = 0;
  /// For a kernel that takes more than `Arguments`.
  void (*launch)(const Kernel&, const Arguments&, Grid, const Context&) = nullptr;
};

}  // namespace foveal::cuda::backward
