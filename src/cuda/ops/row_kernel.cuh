// Kernels in which a warp takes one row at a time.
#pragma once

#include "cuda/ptx/ptx.cuh"
#include "cuda/runtime/runtime.hpp"

namespace foveal::cuda {

inline constexpr int kRowWarps = 4;
inline constexpr int kRowThreads = kRowWarps * kWarpSize;

FOVEAL_SHARED int64_t row_count(const Rows& rows, int heads) {
  return int64_t{rows.outer_count} * rows.token_count * heads;
}

inline Grid grid_for_rows(int64_t rows, Device device) {
  const int most_blocks = 16 * gpu(device).multiprocessors;
  return {static_cast<int>(clamp<int64_t>(ceil_div<int64_t>(rows, kRowWarps), 1, most_blocks)),
          kRowThreads};
}

/// This warp's number in the grid, and how many there are.
FOVEAL_DEVICE int row_warp() { return static_cast<int>(blockIdx.x) * kRowWarps + warp_index(); }
FOVEAL_DEVICE int row_warps() { return static_cast<int>(gridDim.x) * kRowWarps; }

/// Calls `visit(slot, head)` on this warp's share of the rows.
template <class Visit>
FOVEAL_DEVICE void for_each_row(const Rows& rows, int heads, Visit visit) {
  for (int64_t row = row_warp(); row < row_count(rows, heads); row += row_warps()) {
    const int64_t token = row / heads;
    visit(Slot{static_cast<int>(token / rows.token_count),
               static_cast<int>(token % rows.token_count)},
          static_cast<int>(row % heads));
  }
}

/// Calls `visit(channel)` on this lane's share of a row.
template <class Visit>
FOVEAL_DEVICE void for_each_channel(int channels, Visit visit) {
  for (int channel = lane_index(); channel < channels; channel += kWarpSize) visit(channel);
}

/// Joins the values of each run of `lanes` lanes, and gives all of them the result.
template <class Combine>
FOVEAL_DEVICE float across_warp(float x, Combine combine, int lanes = kWarpSize) {
  FOVEAL_UNROLL
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    x = combine(x, __shfl_xor_sync(kWholeWarp, x, distance));
  }
  return x;
}

FOVEAL_DEVICE float warp_sum(float x, int lanes = kWarpSize) {
  return across_warp(
      x, [](float a, float b) { return a + b; }, lanes);
}

}  // namespace foveal::cuda
