// The producer warp that brings a tile's queries in and takes its output away.
#pragma once

#include "cuda/schedule/tile_walk.cuh"
#include "cuda/sm90/storage.cuh"
#include "cuda/tma/coordinates.cuh"

namespace foveal::cuda::sm90 {

template <class C>
FOVEAL_DEVICE void prefetch_queries(const TmaArguments& args, const Tile& tile) {
  if (!elected()) return;
  for (int slab = 0; slab < tile.slabs; ++slab) {
    prefetch_rows<C::kQueryWidth>(args.q, slab_coord(args, tile, slab));
  }
}

template <class C>
FOVEAL_DEVICE void load_queries(const TmaArguments& args, Storage<C>& shared, const Tile& tile,
                                Cursor<C::kQueryStages> at) {
  // Where the buffer is still in use, the queries wait in L2.
  if (!C::kStagesOutput) prefetch_queries<C>(args, tile);
  for (int slab = 0; slab < C::kSlabs; ++slab) {
    shared.query_rings[slab].await_empty(at);
    if (elected()) {
      Barrier& landed = shared.query_rings[slab].full[at.stage];
      landed.arrive_expecting(slab < tile.slabs ? args.slab_bytes<C::kQueryWidth>() : 0);
      if (slab >= tile.slabs) continue;
      copy_rows(shared.queries[at.stage][slab].template part<C::kQueryWidth>(0), 0, args.q,
                slab_coord(args, tile, slab), landed);
    }
  }
}

/// The queries of a group that shares a prefix lie anywhere, so each lane loads one by itself.
template <class C>
FOVEAL_DEVICE void gather_queries(const TmaArguments& args, Storage<C>& shared, const Tile& tile,
                                  Cursor<C::kQueryStages> at) {
  const Tiling& tiling = args.schedule.tiling;
  const int heads = tiling.slab_heads.value();
  const int first = tiling.first_query(tile.first_slab);
  const int queries = min(tile.sequence.queries - first, tiling.slab_queries);
  auto& slab = shared.queries[at.stage][0];
  Barrier& landed = shared.query_rings[0].full[at.stage];
  shared.query_rings[0].await_empty(at);
  if (lane_index() == 0) landed.arrive_expecting(queries * heads * slab.kPanels * kPanelRowBytes);
  for (int query = lane_index(); query < queries; query += kWarpSize) {
    const Slot slot = query_slot(args.problem, args.schedule, tile, first + query);
    copy_rows(slab, query * heads, args.q, {slot.outer, slot.token, tile.kv_head * heads}, landed);
  }
  __syncwarp();
}

/// Stores the output that the consumers leave in place of a tile's queries.
template <class C>
FOVEAL_DEVICE void store_output(const TmaArguments& args, Storage<C>& shared, const Tile& tile,
                                Cursor<C::kQueryStages> at) {
  const Tiling& tiling = args.schedule.tiling;
  for (int slab = 0; slab < (tile.is_partial() ? 0 : tile.slabs); ++slab) {
    const auto& output = shared.queries[at.stage][slab];
    BoxCoord coord = slab_coord(args, tile, slab);
    const int queries = tile.sequence.queries - tiling.first_query(tile.first_slab + slab);
    shared.query_rings[slab].await_released(at);
    if (queries >= tiling.slab_queries || !args.stores_by_query()) {
      if (elected()) store_rows<C::kDv>(output, 0, args.out, coord);
      continue;
    }
    // The rest of the slab would overwrite the next sequence.
    for (int query = lane_index(); query < queries; query += kWarpSize) {
      store_rows<C::kDv>(output, query * tiling.slab_heads.value(), args.out_by_query,
                         {coord.outer, coord.token + query, coord.head});
    }
  }
  await_stores_read();
  __syncwarp();
}

template <class C>
FOVEAL_DEVICE void move_slabs(const TmaArguments& args, Storage<C>& shared) {
  // A tile stays open from its queries to its output.
  constexpr int kMostOpen = C::kStagesOutput ? C::kQueryStages : 1;
  Cursor<kTileStages> next_tile;
  Cursor<kTileStages> oldest_tile;
  Cursor<C::kQueryStages> next_buffer;
  Cursor<C::kQueryStages> oldest_buffer;
  constexpr bool kGathers = C::kWalk == Walk::shares_prefixes;
  for (int first_row = 0; kGathers && first_row < kSlabRows; first_row += 16) {
    for (auto& slabs : shared.queries) zero_idle_rows(slabs[0], first_row, 0);
  }
  for (int open = 0;; --open, oldest_buffer.advance()) {
    for (; open < kMostOpen && shared.await_tile(next_tile) > 0; ++open) {
      if constexpr (kGathers) {
        gather_queries(args, shared, shared.tiles[next_tile.stage], next_buffer);
      } else {
        load_queries(args, shared, shared.tiles[next_tile.stage], next_buffer);
      }
      next_tile.advance();
      next_buffer.advance();
    }
    if (open == 0) return;
    if constexpr (C::kStagesOutput) {
      store_output(args, shared, shared.tiles[oldest_tile.stage], oldest_buffer);
    }
    shared.release_tile(oldest_tile);
  }
}

}  // namespace foveal::cuda::sm90
