// The inverse rotary embedding and the quantized formats, straight from the registers. Few warps
// run this and nothing overlaps it, so its time is its count of instructions.
#pragma once

#include "cuda/epilogue/epilogue.cuh"
#include "cuda/epilogue/output_runs.cuh"
#include "cuda/sm90/wide/arguments.hpp"

namespace foveal::cuda::sm90::wide {

/// Asks for what the tile's end reads. Any earlier, the keys would push it out of L2 again.
FOVEAL_DEVICE void prefetch_transform(const Problem& p, const Tile& tile, const Row& row) {
  if (p.out.global_scale != nullptr) prefetch_to_l2(p.out.global_scale);
  if (p.out_rotation.pairs == 0) return;
  const Slot slot = query_slot(p, tile.sequence, row.query);
  const int pair = kRotaryPairs / 4 * (lane_index() % 4);
  prefetch_to_l2(p.out_rotation.cos.at(slot.outer, slot.token, pair));
  prefetch_to_l2(p.out_rotation.sin.at(slot.outer, slot.token, pair));
}

/// Calls `store(run, row, channel)` on each run.
template <class Store>
FOVEAL_DEVICE void for_each_run(Fragment<kHalfChannels>& output, int first_channel, int channels,
                                Store store) {
  static_assert(kHalfChannels == 2 * kRunChannels);
  Run& run = output.part<kRunChannels>(0);
#pragma unroll 1
  for (int first = 0; first < kHalfChannels; first += kRunChannels) {
    if (first_channel + first >= channels) break;
    store(run, 0, first_channel + first);
    store(run, 1, first_channel + first);
    run.for_each([&](int row, int n, float& x) { x = output(row, Run::kPerRow + n); });
  }
}

/// Ends a lane's two rows. A quantized output has whole runs.
template <class T>
FOVEAL_DEVICE void store_transformed(Fragment<kHalfChannels>& output, const Problem& p,
                                     const Tile& tile, const Row (&rows)[2],
                                     const float (&factors)[2], int first_channel) {
  const auto target = [&](int row) {
    return Target{query_slot(p, tile.sequence, rows[row].query), rows[row].head, rows[row].exists};
  };
  const float global_scale = p.out.divisor();
  output.scale_rows(factors);
  if (p.out_rotation.pairs > 0 && first_channel + kHalfChannels == p.dv) {
    auto& last = output.part<2 * kRotaryPairs>(kHalfChannels / (2 * kRotaryPairs) - 1);
    unrotate_row(last, 0, p.out_rotation, target(0).slot);
    unrotate_row(last, 1, p.out_rotation, target(1).slot);
  }
  if (p.out.dtype == DType::fp8) {
    for_each_run(output, first_channel, p.dv, [&](const Run& run, int row, int channel) {
      store_fp8(run, row, p.out, target(row), channel);
    });
  } else if (p.out.dtype == DType::nvfp4) {
    for_each_run(output, first_channel, p.dv, [&](const Run& run, int row, int channel) {
      store_nvfp4(run, row, p.out, target(row), channel, global_scale);
    });
  } else {
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const Target to = target(row);
      store_row<T>(output, row, 1, p.out.row(to.slot, to.head) + first_channel * sizeof(T),
                   to.exists ? p.dv - first_channel : 0);
    }
  }
}

}  // namespace foveal::cuda::sm90::wide
