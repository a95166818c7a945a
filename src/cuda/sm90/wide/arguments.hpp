// What the host hands the wide kernel.
#pragma once

#include "cuda/sm90/kernels.hpp"
#include "cuda/tma/wide_rules.hpp"

namespace foveal::cuda::sm90::wide {

using namespace cuda::wide;

/// How keys reach shared memory: by TMA, gathered a row at a time, or gathered as fp8_bf16.
enum class Loads { boxes, rows, mixed_rows };

struct WideArguments : TmaArguments {
  /// The blocks in a cluster, a slab each. They take turns to load a panel for all.
  int cluster_size;
  /// The values are the keys' first channels, and are loaded once for both products.
  bool shares_values;
  bool general_scores;
  /// For a gathering kernel, the call itself. With listed keys, `problem` is the same call with the
  /// places in each query's list for keys.
  Problem source;
};

/// One that `transforms` rotates and quantizes its output.
Kernel find_kernel(DType dtype, Loads loads, bool transforms);

}  // namespace foveal::cuda::sm90::wide
