// The wide kernel's shared memory.
#pragma once

#include "cuda/sm90/wgmma.cuh"
#include "cuda/sm90/wide/arguments.hpp"
#include "cuda/softmax/row_stats.cuh"
#include "cuda/tma/gathered_rows.cuh"
#include "cuda/tma/rings.cuh"

namespace foveal::cuda::sm90::wide {

inline constexpr int kHalfPanels = kHalfChannels / kPanelChannels;
inline constexpr int kBuffers = 2;
inline constexpr int kLoadingWarps = kWarpgroupWarps - 1;

// Named barriers.
inline constexpr int kScorerBarrier = 1;
inline constexpr int kTurnBarrier = 2;
inline constexpr int kFirstHalfBarrier = 3;

using Block = SharedTile<kKeys, kMaxD>;

/// The panels of one half of a row that a head has. The second half of a key can have five.
struct Panels {
  int first;
  int end;

  FOVEAL_DEVICE Panels(int half, int channels)
      : first(half * kHalfPanels),
        end(clamp(ceil_div(channels, kPanelChannels), first,
                  half == 0 ? kHalfPanels : Block::kPanels)) {}
};

/// Blocks are loaded into the two buffers in turn: keys and values, or blocks that are both.
FOVEAL_DEVICE void advance_block(Cursor<kBuffers>& at, const WideArguments& args) {
  at.advance();
  if (!args.shares_values) at.advance();
}

/// What a scoring warp hands the two warps that accumulate its rows, in the order of its registers.
struct Handoff {
  uint4 probs[kKeys / 16][kWarpSize];
  /// By quad: what the output so far is multiplied by, and after a tile's last block the totals.
  float2 corrections[kWarpSize / 4];
  RowStats totals[kWarpSize / 4][2];
};

struct Storage : TileQueue {
  SharedTile<kSlabRows, kMaxD> queries;
  Block buffers[kBuffers];
  Handoff handoffs[kWarpgroupWarps];

  Ring<1> query_ring;
  /// Each half of a buffer is filled and freed by itself, which leaves its next load more time.
  Ring<kBuffers> halves[kHalves];
  Ring<1> handoff_rings[kWarpgroupWarps];
  /// A bit for each gathered key that counts.
  uint2 listed[kBuffers];
  Listing listings[kTileStages];
  /// A half of codes has been widened.
  Barrier widened[kHalves][kBuffers];

  FOVEAL_DEVICE void init(int cluster_size, bool gathers) {
    tile_ring.init((1 + kHalves) * kWarpgroupWarps + kLoadingWarps);
    query_ring.init(kWarpgroupWarps);
    // A gathering warp arrives once for each lane's copies, and once for its `listed` bits.
    const int writers = gathers ? kLoadingWarps * (kWarpSize + 1) : 1;
    for (auto& ring : halves) ring.init(cluster_size * kWarpgroupWarps, writers);
    for (int i = 0; gathers && i < kHalves * kBuffers; ++i)
      widened[i / kBuffers][i % kBuffers].init(kWarpgroupWarps);
    for (auto& ring : handoff_rings) ring.init(kHalves);
    fence_async_proxy();
  }

  /// Tells every block of the cluster that this warp is done with a half.
  FOVEAL_DEVICE void release_half(int half, Cursor<kBuffers> at, int cluster_size) {
    if (lane_index() < cluster_size) halves[half].empty[at.stage].arrive_in_block(lane_index());
  }
};

}  // namespace foveal::cuda::sm90::wide
