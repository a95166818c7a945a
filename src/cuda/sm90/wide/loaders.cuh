// The wide kernel's producer warps: one draws tiles and loads queries, and the others fill the
// buffers.
#pragma once

#include "cuda/schedule/key_blocks.cuh"
#include "cuda/schedule/tile_walk.cuh"
#include "cuda/sm90/wide/storage.cuh"
#include "cuda/tma/coordinates.cuh"

namespace foveal::cuda::sm90::wide {

/// The queries of a group that shares a prefix lie anywhere, so each is loaded by itself, a panel a
/// lane.
FOVEAL_DEVICE void gather_queries(const WideArguments& args, Storage& shared, const Tile& tile) {
  const Tiling& tiling = args.schedule.tiling;
  const int heads = tiling.slab_heads.value();
  const int panels = ceil_div(args.problem.d, kPanelChannels);
  const int first = tiling.first_query(tile.first_slab);
  const int queries = min(tile.sequence.queries - first, tiling.slab_queries);
  const Slot own =
      query_slot(args.problem, args.schedule, tile, first + min(lane_index(), queries - 1));
  Barrier& landed = shared.query_ring.full[0];
  if (lane_index() == 0) landed.arrive_expecting(queries * heads * panels * kPanelRowBytes);
#pragma unroll 1
  for (int query = 0; query < queries; ++query) {
    const BoxCoord coord{__shfl_sync(kWholeWarp, own.outer, query),
                         __shfl_sync(kWholeWarp, own.token, query), tile.kv_head * heads,
                         lane_index() * kPanelChannels};
    if (lane_index() < panels)
      copy_box(shared.queries.panels[lane_index()][query * heads], args.q, coord, landed);
  }
}

template <bool Gathers, bool SharesPrefixes>
FOVEAL_DEVICE void draw_tiles(const WideArguments& args, Storage& shared) {
  for (int first_row = 0; SharesPrefixes && first_row < kSlabRows; first_row += 16)
    zero_idle_rows(shared.queries, first_row, args.schedule.tiling.slab_heads.value());
  TileWalk<SharesPrefixes ? Walk::shares_evenly : Walk::splits_evenly> walk(
      args.problem, args.schedule, static_cast<int>(blockIdx.x) / args.cluster_size, true);
  const Tiling& tiling = args.schedule.tiling;
  const int panels = ceil_div(args.problem.d, kPanelChannels);
  Tile tile;
  Cursor<1> query_at;
  Cursor<kTileStages> at;
  for (bool is_first = true;; is_first = false, at.advance(), query_at.advance()) {
    if (!walk.next(tile)) tile.blocks = 0;
    if (is_first) await_cluster();
    if (Gathers && tile.blocks > 0) {
      const Listing listing = listing_of(args.source, tiling, tile);
      shared.tile_ring.await_empty(at);
      if (lane_index() == 0) shared.listings[at.stage] = listing;
      __syncwarp();
    }
    shared.publish_tile(at, tile);
    if (tile.blocks == 0) return;

    BoxCoord coord = slab_coord(args, tile, rank_in_cluster());
    coord.channel = lane_index() * kPanelChannels;
    if (!is_first && lane_index() < panels) prefetch_box(args.q, coord);
    await_previous_kernel();
    shared.query_ring.await_empty(query_at);
    if constexpr (SharesPrefixes) {
      gather_queries(args, shared, tile);
    } else {
      Barrier& landed = shared.query_ring.full[0];
      if (lane_index() == 0) landed.arrive_expecting(panels * args.slab_bytes<kPanelChannels>());
      if (lane_index() < panels)
        copy_box(shared.queries.panels[lane_index()], args.q, coord, landed, !tile.is_partial());
    }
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

/// A block of keys or values as TMA sees it. A lane knows where one box of its rows starts.
class Boxes {
 public:
  FOVEAL_DEVICE Boxes(const WideArguments& args, Storage& shared, const Load& load)
      : args_(args),
        shared_(shared),
        load_(load),
        map_(load.is_values ? args.v : args.k),
        channels_(load.is_values ? args.problem.dv : args.problem.d),
        row_(lane_index() * args.box_keys),
        slot_(row_ < kKeys ? box_slot(args, load.tile, load.first_key + row_) : Slot{}) {}

  FOVEAL_DEVICE void copy() const {
    // Nothing can start before the first block is there, so the second must not hold it up.
    if (load_.is_early && load_.at.stage == 1) shared_.halves[0].await_full({});
    if (args_.cluster_size == 1) return stream();
    if (!load_.is_early && load_.tile.is_only_reader) prefetch();
    for (int half = 0; half < kHalves; ++half) multicast(half);
  }

 private:
  /// Waits until a half is free, and announces its bytes.
  FOVEAL_DEVICE Panels open(int half) const {
    const Panels panels(half, channels_);
    shared_.halves[half].await_empty(load_.at);
    if (lane_index() == 0)
      landed(half).arrive_expecting((panels.end - panels.first) * Block::kPanelBytes);
    return panels;
  }

  /// Copies the boxes in the order of their addresses.
  FOVEAL_DEVICE void stream() const {
    open(0);
    open(1);
    const int kv_head = uniform(load_.tile.kv_head);
    const bool is_read_once = uniform(load_.tile.is_only_reader);
    for (int row = 0, lane = 0; row < kKeys; row += args_.box_keys, ++lane) {
      const Slot slot{__shfl_sync(kWholeWarp, slot_.outer, lane),
                      __shfl_sync(kWholeWarp, slot_.token, lane)};
      if (!elected()) continue;
      FOVEAL_UNROLL
      for (int panel = 0; panel < Block::kPanels; ++panel) {
        if (panel * kPanelChannels >= channels_) break;
        copy_box(shared_.buffers[load_.at.stage].panels[panel][row], map_,
                 {slot.outer, slot.token, kv_head, panel * kPanelChannels},
                 landed(panel < kHalfPanels ? 0 : 1), is_read_once);
      }
    }
    __syncwarp();
  }

  /// A cluster computes for long enough that its next block can reach L2 before the buffer is free.
  FOVEAL_DEVICE void prefetch() const {
    shared_.halves[1].await_full({load_.at.stage, load_.at.parity ^ 1});
    for (int panel = rank_in_cluster(); row_ < kKeys && panel * kPanelChannels < channels_;
         panel += args_.cluster_size) {
      prefetch_box(map_, coord(panel));
    }
  }

  FOVEAL_DEVICE void multicast(int half) const {
    const Panels panels = open(half);
    for (int panel = panels.first + rank_in_cluster(); row_ < kKeys && panel < panels.end;
         panel += args_.cluster_size) {
      multicast_box(shared_.buffers[load_.at.stage].panels[panel][row_], map_, coord(panel),
                    landed(half), args_.cluster_size);
    }
    __syncwarp();
  }

  FOVEAL_DEVICE Barrier& landed(int half) const {
    return shared_.halves[half].full[load_.at.stage];
  }
  FOVEAL_DEVICE BoxCoord coord(int panel) const {
    return {slot_.outer, slot_.token, load_.tile.kv_head, panel * kPanelChannels};
  }

  const WideArguments& args_;
  Storage& shared_;
  const Load& load_;
  const CUtensorMap& map_;
  const int channels_;
  const int row_;
  const Slot slot_;
};

/// Calls `fill(load)` on every load, in order.
template <class Fill>
FOVEAL_DEVICE void for_each_load(const WideArguments& args, Storage& shared, Fill fill) {
  const int loads_per_block = args.shares_values ? 1 : 2;
  Cursor<kTileStages> tile_at;
  Cursor<kBuffers> at;
  bool is_early = true;
  while (shared.await_tile(tile_at) > 0) {
    const Tile& tile = shared.tiles[tile_at.stage];
    for (KeyBlocks<kKeys> block(args.schedule, tile); block; block.advance()) {
      for (int n = 0; n < loads_per_block; ++n, at.advance()) {
        is_early &= at.parity == 0;
        fill(Load{tile, shared.listings[tile_at.stage], block.first_key(), n == 1, at, is_early});
      }
    }
    shared.release_tile(tile_at);
  }
  // A block's barriers have to outlive its cluster's last arrivals.
  for (int n = 0; n < kBuffers; ++n, at.advance()) {
    for (auto& ring : shared.halves) ring.await_empty(at);
  }
}

}  // namespace foveal::cuda::sm90::wide
