// Where a tile's boxes lie in the tensors that TMA reads.
#pragma once

#include "cuda/schedule/tiles.cuh"
#include "cuda/tma/arguments.hpp"
#include "cuda/tma/async.cuh"

namespace foveal::cuda {

/// TMA answers a copy from here with zeros and reads nothing.
inline constexpr int kNowhere = -1;

/// A slab's first row in q or in the output.
FOVEAL_DEVICE BoxCoord slab_coord(const TmaArguments& args, const Tile& tile, int slab) {
  const Tiling& tiling = args.schedule.tiling;
  const Slot slot =
      query_slot(args.problem, tile.sequence, tiling.first_query(tile.first_slab + slab));
  return {slot.outer, slot.token, tiling.first_head(tile.kv_head, tile.first_slab + slab)};
}

/// Where a box of keys starts. Boxes that the tile does not need are nowhere.
FOVEAL_DEVICE Slot box_slot(const TmaArguments& args, const Tile& tile, int key) {
  const Problem& p = args.problem;
  if (key >= tile.keys.hi || key + args.box_keys <= tile.keys.lo) return {kNowhere, 0};
  if (!p.page_table) return key_slot(p, tile.sequence, key);
  // TMA checks bounds, so a bad page number needs no clamp.
  return {p.page_table.integer(tile.sequence.index, args.page_size.quotient(key)),
          args.page_size.remainder(key)};
}

/// Finding a tile takes microseconds, for which memory would idle. Where each key head is one tile
/// of known length, a warp can tell its first block sooner, and asks for it in L2. That is harmless
/// even while the previous kernel writes it.
FOVEAL_DEVICE void prefetch_first_keys(const TmaArguments& args, int block_keys, bool with_values) {
  const Problem& p = args.problem;
  const Schedule& schedule = args.schedule;
  const Tiling& tiling = schedule.tiling;
  if (schedule.row_tiles != 1 || p.is_ragged() || p.page_table || p.key_ranges) return;
  const int splits = schedule.whole_sequences > 0 ? 1 : schedule.splits;
  const auto [part, head] = take_digit(blockIdx.x, splits);
  const KeyRange keys = share_of(p, tiling, tiling.window(p, sequence_of(p, 0), 0), part, splits);
  BoxCoord coord{tiling.kv_heads.quotient(head), keys.lo, tiling.kv_heads.remainder(head),
                 lane_index() * kPanelChannels};
  for (; coord.token < min(keys.hi, keys.lo + block_keys); coord.token += args.box_keys) {
    if (coord.channel < p.d) prefetch_box_to_read_once(args.k, coord);
    if (with_values && coord.channel < p.dv) prefetch_box_to_read_once(args.v, coord);
  }
}

}  // namespace foveal::cuda
