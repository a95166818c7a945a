// Where a tile's boxes lie in the tensors that TMA reads.
#pragma once

#include "cuda/sm90/arguments.hpp"
#include "cuda/sm90/async.cuh"
#include "cuda/tiles.cuh"

namespace foveal::cuda::sm90 {

/// TMA answers a copy from here with zeros and reads nothing.
inline constexpr int kNowhere = -1;

/// A slab's first row in q or in the output.
FOVEAL_DEVICE Corner slab_corner(const Arguments& args, const Tile& tile, int slab) {
  const Tiling& tiling = args.schedule.tiling;
  const Slot slot =
      query_slot(args.problem, tile.sequence, tiling.first_query(tile.first_slab + slab));
  return {slot.outer, slot.token, tiling.first_head(tile.kv_head, tile.first_slab + slab)};
}

/// Where a box of keys starts. Boxes that the tile does not need are nowhere.
FOVEAL_DEVICE Slot box_slot(const Arguments& args, const Tile& tile, int key) {
  const Problem& p = args.problem;
  if (key >= tile.keys.hi || key + args.box_keys <= tile.keys.lo) return {kNowhere, 0};
  if (!p.page_table) return key_slot(p, tile.sequence, key);
  // TMA checks bounds, so a bad page number needs no clamp.
  return {p.page_table.integer(tile.sequence.index, args.page_size.quotient(key)),
          args.page_size.remainder(key)};
}

}  // namespace foveal::cuda::sm90
