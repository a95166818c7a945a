// A GPU's thread block as the team of a job.
#pragma once

#include "decomposed/slab.hpp"

namespace foveal::decomposed {

/// A wave of 64 lanes acts as two such groups.
inline constexpr int kGroupLanes = 32;
inline constexpr int kMostGroups = kMostThreads / kGroupLanes;

/// `Gpu::exchange(x, distance)` gives the x of the lane `own ^ distance`, and `Gpu::sync()` waits
/// for the block.
template <class Gpu>
struct Block : Gpu {
  int index;
  int rank;
  int size;
  /// `kMostGroups` floats of shared memory.
  float* partials;

  [[nodiscard]] FOVEAL_SHARED float max(float x) const {
    return reduce(x, -kInfinity, [](float a, float b) { return larger(a, b); });
  }
  [[nodiscard]] FOVEAL_SHARED float sum(float x) const {
    return reduce(x, 0, [](float a, float b) { return a + b; });
  }

 private:
  template <class Join>
  FOVEAL_SHARED float reduce(float x, float neutral, Join join) const {
    const auto across_lanes = [&](float own) {
      for (int distance = kGroupLanes / 2; distance > 0; distance /= 2) {
        own = join(own, Gpu::exchange(own, distance));
      }
      return own;
    };
    const int lane = rank % kGroupLanes;
    x = across_lanes(x);
    if (lane == 0) partials[rank / kGroupLanes] = x;
    Gpu::sync();
    x = lane < size / kGroupLanes ? partials[lane] : neutral;
    Gpu::sync();
    return across_lanes(x);
  }
};

}  // namespace foveal::decomposed
