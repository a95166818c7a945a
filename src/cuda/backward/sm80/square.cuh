// The dot products of 64 queries by 64 keys at any head size, for the lesser kernels. They load
// without a pipeline: several thread blocks on a multiprocessor overlap each other instead.
#pragma once

#include "cuda/backward/sm80/products.cuh"

namespace foveal::cuda::backward::sm80::square {

inline constexpr int kSide = 64;
inline constexpr int kThreads = kSide / 16 * kWarpSize;

template <class T>
struct Operands {
  static constexpr int kChannels = 128 / sizeof(T);

  PaddedTile<T, kSide, kChannels> queries, d_outs, keys, values;

  /// S = Q K^T and dP = dO V^T.
  FOVEAL_DEVICE void multiply(Fragment<kSide>& scores, Fragment<kSide>& gradients,
                              const BackwardProblem& p, const Sequence& s, const Step& step) {
    scores.clear();
    gradients.clear();
#pragma unroll 1
    for (int chunk = 0; chunk * kChannels < max(p.d, p.dv); ++chunk) {
      __syncthreads();
      fetch_queries<kThreads>(queries, d_outs, p, s, step, chunk);
      fetch_keys<kThreads>(keys, values, p, s, step, chunk);
      commit_copies();
      await_copies<0>();
      __syncthreads();
      add_dots(scores, queries, warp_index() * 16, keys);
      add_dots(gradients, d_outs, warp_index() * 16, values);
    }
  }
};

}  // namespace foveal::cuda::backward::sm80::square
