// Four channels of a row, for kernels that join results a piece at a time.
#pragma once

#include "cuda/softmax/row_stats.cuh"

namespace foveal::cuda {

/// A piece of a result over some keys. It starts empty, and joining an empty one changes no bit.
struct Partial {
  RowStats stats;
  float4 sum{};

  FOVEAL_DEVICE void join(const Partial& later) {
    const Join join(stats, later.stats);
    stats = join.stats;
    sum = {join(sum.x, later.sum.x), join(sum.y, later.sum.y), join(sum.z, later.sum.z),
           join(sum.w, later.sum.w)};
  }

  FOVEAL_DEVICE Partial of_lane(uint32_t lanes, int distance) const {
    const auto get = [&](float x) { return __shfl_xor_sync(lanes, x, distance); };
    return {{get(stats.max), get(stats.sum)}, {get(sum.x), get(sum.y), get(sum.z), get(sum.w)}};
  }
};

template <class T>
FOVEAL_DEVICE uint2 pack_four(float4 x) {
  return {pack<T>(x.x, x.y), pack<T>(x.z, x.w)};
}

}  // namespace foveal::cuda
