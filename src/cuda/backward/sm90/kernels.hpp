// What the host hands Hopper's backward kernels, and its way to them.
#pragma once

#include <cuda.h>

#include "cuda/backward/kernel.hpp"

namespace foveal::cuda::backward::sm90 {

/// Every box is 64 tokens by 64 channels, or 64 queries by 64 keys.
struct TmaJob : Arguments {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  CUtensorMap d_out;
  CUtensorMap bias;
};

void launch_with_maps(const Kernel&, const Arguments&, Grid, const Context&);

inline constexpr int kMostOnePassChannels = 128;
inline constexpr int kMostWideChannels = 512;

/// These two return no function if the build has only a sample of the kernels.
template <DType Type>
Kernel one_pass_kernel(int channels, Scores kind);

/// For the pass whose tiles own keys, or queries. A head wider than its channels takes a cluster.
template <DType Type>
Kernel wide_kernel(int d, int dv, Scores kind, bool owns_keys);

/// For the bias's gradient, with `Scores::biased`.
template <DType Type>
Kernel bias_kernel(int channels);

}  // namespace foveal::cuda::backward::sm90
