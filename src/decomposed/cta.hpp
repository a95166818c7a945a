// A kernel of this route is a job: `ctas()` thread blocks (CTAs, AMD's workgroups) of `threads()`
// threads each call `run(cta)`. Jobs work with CTAs of any size, so tests run them on the host.
#pragma once

#include "decomposed/matrix.hpp"

namespace foveal::decomposed {

/// Reductions go through groups of this many lanes: a warp, or half of a 64-lane wave.
inline constexpr int kGroupLanes = 32;
inline constexpr int kMostGroups = kMostThreads / kGroupLanes;

/// `Gpu::exchange(x, distance)` gives the x of the lane `own ^ distance`, and `Gpu::sync()` waits
/// for the CTA, as `max` and `sum` do.
template <class Gpu>
struct Cta : Gpu {
  int index;
  /// This thread's number, and how many the CTA has.
  int thread;
  int threads;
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
    const int lane = thread % kGroupLanes;
    x = across_lanes(x);
    if (lane == 0) partials[thread / kGroupLanes] = x;
    Gpu::sync();
    x = lane < threads / kGroupLanes ? partials[lane] : neutral;
    Gpu::sync();
    return across_lanes(x);
  }
};

}  // namespace foveal::decomposed
