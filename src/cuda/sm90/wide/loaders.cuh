// The wide kernel's producer warps: one draws tiles and loads queries, and the others fill the
// buffers.
#pragma once

#include "cuda/sm90/corners.cuh"
#include "cuda/sm90/wide/storage.cuh"

namespace foveal::cuda::sm90::wide {

template <bool Gathers>
FOVEAL_DEVICE void draw_tiles(const WideArguments& args, Storage& shared) {
  TileWalk walk(args.problem, args.schedule, static_cast<int>(blockIdx.x) / args.team, true);
  const Tiling& tiling = args.schedule.tiling;
  const int panels = ceil_div(args.problem.d, kPanelChannels);
  Tile tile;
  Cursor<1> query_at;
  Cursor<kTileStages> at;
  for (bool is_first = true;; is_first = false, at.advance(), query_at.advance()) {
    if (!(Gathers ? next_with_queries(walk, tiling, tile) : walk.next(tile))) tile.blocks = 0;
    if (is_first) await_cluster();
    if (Gathers && tile.blocks > 0) {
      const Listing listing = listing_of(args.source, tiling, tile);
      shared.tile_ring.await_empty(at);
      if (lane_index() == 0) shared.listings[at.stage] = listing;
      __syncwarp();
    }
    shared.publish_tile(at, tile);
    if (tile.blocks == 0) return;

    Corner corner = slab_corner(args, tile, rank_in_cluster());
    corner.channel = lane_index() * kPanelChannels;
    if (!is_first && lane_index() < panels) prefetch_box(args.q, corner);
    await_previous_kernel();
    shared.query_ring.await_empty(query_at);
    Barrier& landed = shared.query_ring.full[0];
    if (lane_index() == 0) landed.arrive_expecting(panels * args.slab_bytes<kPanelChannels>());
    if (lane_index() < panels)
      copy_box(shared.queries.panels[lane_index()], args.q, corner, landed, !tile.is_partial());
    __syncwarp();
  }
}

/// One buffer's load of one block.
struct Load {
  const Tile& tile;
  const Listing& listing;
  int first_key;
  bool is_values;
  Cursor<kBuffers> at;
  /// Both buffers are free at the start, which takes another order than the later loads.
  bool is_early;

  /// Which warp copies it with TMA.
  FOVEAL_DEVICE int issuer() const { return is_early ? 0 : at.stage; }
};

/// Copies a block with TMA, a box a lane.
FOVEAL_DEVICE void copy_block(const WideArguments& args, Storage& shared, const Load& load) {
  const CUtensorMap& map = load.is_values ? args.v : args.k;
  const int channels = load.is_values ? args.problem.dv : args.problem.d;
  const int row = lane_index() * args.box_keys;
  const Slot slot = row < kKeys ? box_slot(args, load.tile, load.first_key + row) : Slot{};
  const bool is_read_once = load.tile.is_only_reader;
  if (load.is_early) {
    // Nothing can start before the first block is there, so the second must not hold it up.
    if (load.at.stage == 1) shared.halves[0].await_full({});
  } else if (args.team > 1 && is_read_once) {
    // A team computes for long enough that its next block can reach L2 before the buffer is free.
    shared.halves[1].await_full({load.at.stage, load.at.parity ^ 1});
    for (int channel = rank_in_cluster() * kPanelChannels; row < kKeys && channel < channels;
         channel += args.team * kPanelChannels) {
      prefetch_box(map, {slot.outer, slot.token, load.tile.kv_head, channel});
    }
  }
  for (int half = 0; half < kHalves; ++half) {
    const Panels panels(half, channels);
    Barrier& landed = shared.halves[half].full[load.at.stage];
    shared.halves[half].await_empty(load.at);
    if (lane_index() == 0)
      landed.arrive_expecting((panels.end - panels.first) * Block::kPanelBytes);
    for (int panel = panels.first + rank_in_cluster(); row < kKeys && panel < panels.end;
         panel += args.team) {
      std::byte* to = shared.buffers[load.at.stage].panels[panel][row];
      const Corner corner{slot.outer, slot.token, load.tile.kv_head, panel * kPanelChannels};
      if (args.team == 1) {
        copy_box(to, map, corner, landed, is_read_once);
      } else {
        multicast_box(to, map, corner, landed, args.team);
      }
    }
    __syncwarp();
  }
}

/// Calls `fill(load)` on every load, in order.
template <class Fill>
FOVEAL_DEVICE void for_each_load(const WideArguments& args, Storage& shared, Fill fill) {
  const int loads_per_block = args.shares_values ? 1 : 2;
  Cursor<kTileStages> tile_at;
  Cursor<kBuffers> at;
  bool is_early = true;
  while (const int blocks = shared.await_tile(tile_at)) {
    const Tile& tile = shared.tiles[tile_at.stage];
    for (int block = 0; block < blocks; ++block) {
      for (int n = 0; n < loads_per_block; ++n, at.advance()) {
        is_early &= at.parity == 0;
        fill(Load{tile, shared.listings[tile_at.stage], tile.first_key + block * kKeys, n == 1, at,
                  is_early});
      }
    }
    shared.release_tile(tile_at);
  }
  // A block's barriers have to outlive its team's last arrivals.
  for (int n = 0; n < kBuffers; ++n, at.advance()) {
    for (auto& ring : shared.halves) ring.await_empty(at);
  }
}

}  // namespace foveal::cuda::sm90::wide
