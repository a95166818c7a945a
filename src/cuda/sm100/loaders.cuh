// The warps that draw tiles, and bring queries, keys and values in through TMA.
#pragma once

#include "cuda/schedule/key_blocks.cuh"
#include "cuda/schedule/tile_walk.cuh"
#include "cuda/sm100/storage.cuh"
#include "cuda/tma/coordinates.cuh"
#include "cuda/tma/gathered_rows.cuh"
#include "cuda/tma/shared_tile.cuh"

namespace foveal::cuda::sm100 {

/// A lane takes a panel. Queries wait in L2 until the last tile's are used up.
template <class C>
FOVEAL_DEVICE void load_queries(const Arguments& args, Storage<C>& shared, const Tile& tile,
                                Parities& parities) {
  const int panels = args.keys.block_panels;
  for (int slab = 0; slab < tile.slabs; ++slab) {
    BoxCoord coord = slab_coord(args, tile, slab);
    coord.channel = lane_index() * kPanelChannels;
    if (lane_index() < panels) prefetch_box(args.q, coord);
    __syncwarp();
    await(shared.queries_empty[slab], parities.next(slab) ^ 1);
    Barrier& landed = shared.queries_full[slab];
    if (lane_index() == 0) landed.arrive_expecting(panels * args.slab_bytes<kPanelChannels>());
    if (lane_index() < panels) {
      copy_box(shared.panels[slab * panels + lane_index()], args.q, coord, landed);
    }
    __syncwarp();
  }
}

template <class C>
FOVEAL_DEVICE void draw_tiles(const Arguments& args, Storage<C>& shared) {
  TileWalk walk(args.problem, args.schedule);
  Tile tile;
  Parities queries;
  Parities wanted;
  for (Cursor<kTileStages> at;; at.advance()) {
    if (!walk.next(tile)) tile.blocks = 0;
    shared.publish_tile(at, tile);
    if (tile.blocks == 0) return;
    await_previous_kernel();
    load_queries(args, shared, tile, queries);
    await(shared.tile_wanted, wanted.next(0));
  }
}

/// Calls `load(tile, first_key)` on every block. One loading warp `asks` for each next tile.
template <class C, class Load>
FOVEAL_DEVICE void for_each_block(const Arguments& args, Storage<C>& shared, bool asks, Load load) {
  constexpr int kBlocksOfNotice = 4;
  shared.for_each_tile([&](const Tile& tile, int blocks) {
    for (KeyBlocks<C::kKeys> block(args.schedule, tile); block; block.advance()) {
      if (asks && block.left() == min(blocks, kBlocksOfNotice)) arrive(shared.tile_wanted);
      load(tile, block.first_key());
    }
  });
}

/// The warp that fills one stream. A box is a panel of a whole block, or of a run within a page.
template <class C>
class Loader {
 public:
  FOVEAL_DEVICE Loader(const Arguments& args, Storage<C>& shared, bool of_keys)
      : args_(args),
        shared_(shared),
        of_keys_(of_keys),
        stream_(of_keys ? args.keys : args.values),
        map_(of_keys ? args.k : args.v),
        at_(stream_) {}

  FOVEAL_DEVICE void run() {
    const Problem& p = args_.problem;
    // Past the end of a dense array TMA writes the zeros itself.
    const bool cleans =
        (!of_keys_ || args_.shares_values) && (p.kv_lengths || p.kv_offsets || p.key_ranges);
    for_each_block(args_, shared_, of_keys_, [&](const Tile& tile, int first_key) {
      find_boxes(tile, first_key);
      const KeyRange written = written_rows(p, tile, first_key);
      if (cleans && !uniform(is_whole_block<C::kKeys>(written))) return load_tail(tile, written);
      for_each_slot(stream_, at_, [&](Place slot, int channel) {
        await(shared_.empty[slot.panel], slot.parity ^ 1);
        expect(shared_.full[slot.panel], stream_.slot_panels);
        copy(tile, slot, channel, shared_.full[slot.panel]);
      });
    });
  }

 private:
  static constexpr int kBoxesPerLane = C::kKeys / kWarpSize;

  FOVEAL_DEVICE int row_of_box(int n) const {
    return (n * kWarpSize + lane_index()) * args_.box_keys;
  }

  /// The page table is read while the slots are still in use.
  FOVEAL_DEVICE void find_boxes(const Tile& tile, int first_key) {
    FOVEAL_UNROLL
    for (int n = 0; n < kBoxesPerLane; ++n) {
      const int row = row_of_box(n);
      if (row < C::kKeys) boxes_[n] = box_slot(args_, tile, first_key + row);
    }
    __syncwarp();
  }

  FOVEAL_DEVICE static void expect(Barrier& landed, int panels) {
    if (lane_index() == 0) landed.arrive_expecting(panels * C::kPanelBytes);
    __syncwarp();
  }

  FOVEAL_DEVICE void copy(const Tile& tile, Place slot, int channel, Barrier& landed) const {
#pragma unroll 1
    for (int panel = 0; panel < stream_.slot_panels; ++panel, channel += kPanelChannels) {
      FOVEAL_UNROLL
      for (int n = 0; n < kBoxesPerLane; ++n) {
        if (row_of_box(n) >= C::kKeys) continue;
        copy_box(shared_.panels[slot.panel + panel][row_of_box(n)], map_,
                 {boxes_[n].outer, boxes_[n].token, tile.kv_head, channel}, landed,
                 tile.is_only_reader);
      }
    }
    __syncwarp();
  }

  /// Loads a block and zeroes the rows that are not `written`.
  FOVEAL_DEVICE void load_tail(const Tile& tile, KeyRange written) {
    Place first = at_;
    expect(shared_.tail_landed, stream_.block_panels);
    for_each_slot(stream_, at_, [&](Place slot, int channel) {
      await(shared_.empty[slot.panel], slot.parity ^ 1);
      copy(tile, slot, channel, shared_.tail_landed);
    });
    await(shared_.tail_landed, tails_.next(0));
    for_each_slot(stream_, first, [&](Place slot, int /*channel*/) {
      for (int panel = 0; panel < stream_.slot_panels; ++panel) {
        zero_rows_outside(shared_.panels[slot.panel + panel], written);
      }
      arrive(shared_.full[slot.panel]);
    });
  }

  const Arguments& args_;
  Storage<C>& shared_;
  const bool of_keys_;
  const Stream stream_;
  const CUtensorMap& map_;
  Place at_;
  Parities tails_;
  Slot boxes_[kBoxesPerLane];
};

}  // namespace foveal::cuda::sm100
