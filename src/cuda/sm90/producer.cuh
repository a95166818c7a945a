// The producer warps of the warp-specialized kernel that draw tiles, load keys and load values.
#pragma once

#include "cuda/schedule/block_list.cuh"
#include "cuda/schedule/key_blocks.cuh"
#include "cuda/schedule/tile_walk.cuh"
#include "cuda/sm90/gather.cuh"
#include "cuda/sm90/slabs.cuh"
#include "cuda/sm90/storage.cuh"
#include "cuda/tma/coordinates.cuh"

namespace foveal::cuda::sm90 {

/// Fetches the first block into L2, which is harmless even while the previous kernel writes it.
/// More would still be on their way when they are loaded, and be read twice.
template <class C>
FOVEAL_DEVICE void prefetch_tile(const TmaArguments& args, const Tile& tile) {
  if (!elected()) return;
  const Slot slot = key_slot(args.problem, tile.sequence, tile.first_key);
  prefetch_rows<C::kD>(args.k, {slot.outer, slot.token, tile.kv_head});
  prefetch_rows<C::kDv>(args.v, {slot.outer, slot.token, tile.kv_head});
}

template <class C>
FOVEAL_DEVICE void draw_tiles(const TmaArguments& args, Storage<C>& shared) {
  TileWalk<C::kWalk> walk(args.problem, args.schedule);
  Tile tile;
  Cursor<1> wanted_at;
  bool is_first = true;
  for (Cursor<kTileStages> at;; at.advance(), wanted_at.advance()) {
    if (!walk.next(tile)) tile.blocks = 0;
    shared.publish_tile(at, tile);
    if (tile.blocks == 0) return;
    if (C::kSlabs > 1 && is_first && !args.problem.is_ragged()) prefetch_tile<C>(args, tile);
    // Behind a short tile the queries' buffer is free too late to hide a load from memory.
    if (C::kWalk == Walk::skips_blocks && !is_first) prefetch_queries<C>(args, tile);
    is_first = false;
    if constexpr (C::kWalk == Walk::shares_prefixes) walk.check_members();

    if (args.schedule.counter != nullptr) shared.tile_wanted.wait(wanted_at.parity);
  }
}

/// Where the lane's first box of a block starts. The page table is read while the slot is still in
/// use.
template <int Keys>
FOVEAL_DEVICE Slot first_box_slot(const TmaArguments& args, const Tile& tile, int first_key) {
  const int row = lane_index() * args.box_keys;
  return row < Keys ? box_slot(args, tile, first_key + row) : Slot{};
}

/// Waits for a free slot and copies a block of keys or values into it, a box a lane.
template <int First = 0, int Step = 1, int Keys, int Channels, int Stages>
FOVEAL_DEVICE void load_block(SharedTile<Keys, Channels>& to, Ring<Stages>& ring, Cursor<Stages> at,
                              Barrier& landed, const CUtensorMap& map, const TmaArguments& args,
                              const Tile& tile, int first_key, Slot slot) {
  int row = lane_index() * args.box_keys;
  ring.await_empty(at);
  if (lane_index() == 0) landed.arrive_expecting(sizeof(to) / Step);
  while (row < Keys) {
    copy_rows<First, Step>(to, row, map, BoxCoord{slot.outer, slot.token, tile.kv_head}, landed,
                           tile.is_only_reader);
    row += kWarpSize * args.box_keys;
    if (row < Keys) slot = box_slot(args, tile, first_key + row);
  }
  __syncwarp();
}

/// Calls `load(tile, block, slot)` on every block. The key loader's walk asks for the next tile.
template <class C, bool AsksForTiles, class Load>
FOVEAL_DEVICE void for_each_block(const TmaArguments& args, Storage<C>& shared, Load load) {
  constexpr int kBlocksOfNotice = (C::kSlabs > 1 ? 512 : 256) / C::kKeys;
  Cursor<kTileStages> tile_at;
  Cursor<C::kKeyStages> at;
  while (const int blocks = shared.await_tile(tile_at)) {
    const Tile& tile = shared.tiles[tile_at.stage];
    for (typename C::BlockCursor block(args.schedule, tile); block; block.advance(), at.advance()) {
      if (AsksForTiles && block.left() == min(blocks, kBlocksOfNotice) && elected()) {
        shared.tile_wanted.arrive();
      }
      load(tile, block, at);
    }
    shared.release_tile(tile_at);
  }
}

FOVEAL_DEVICE BoxCoord bias_coord(const TmaArguments& args, const Tile& tile, int slab, int key) {
  const Tiling& tiling = args.schedule.tiling;
  return {tile.sequence.index, tiling.first_query(slab), tiling.first_head(tile.kv_head, slab),
          key};
}

template <class C>
FOVEAL_DEVICE void load_bias(const TmaArguments& args, Storage<C>& shared, const Tile& tile,
                             int first_key, Cursor<C::kKeyStages> at) {
  Barrier& landed = shared.key_ring.full[at.stage];
  shared.key_ring.await_empty(at);
  if (elected()) {
    landed.expect(tile.slabs * args.slab_bytes<C::kKeys>());
    for (int slab = tile.first_slab; slab < tile.first_slab + tile.slabs; ++slab) {
      copy_rows(shared.bias[at.stage][slab - tile.first_slab], 0, args.bias,
                bias_coord(args, tile, slab, first_key), landed);
    }
  }
  __syncwarp();
}

template <class C>
FOVEAL_DEVICE void load_keys(const TmaArguments& args, Storage<C>& shared) {
  for_each_block<C, true>(
      args, shared, [&](const Tile& tile, const auto& block, Cursor<C::kKeyStages> at) {
        const int first_key = block.first_key();
        const Slot slot = first_box_slot<C::kKeys>(args, tile, first_key);
        if constexpr (C::kScores == Scores::biased) {
          if (!block.kCanSkip || block.is_partial()) load_bias(args, shared, tile, first_key, at);
        }
        load_block(shared.keys[at.stage], shared.key_ring, at, shared.key_ring.full[at.stage],
                   args.k, args, tile, first_key, slot);
      });
}

/// The keys of a block that a boolean mask hides from the whole tile: word `n` in lane `n`. They
/// may be padding that nobody wrote, and zeroing their values is far cheaper than recomputing the
/// tile.
template <class C>
FOVEAL_DEVICE uint32_t unseen_keys(const TmaArguments& args, const Tile& tile,
                                   const typename C::BlockCursor& block) {
  if (!block.is_partial() || !args.problem.mask || lane_index() >= C::kKeys / kWordKeys) return 0;
  const BlockLists& lists = args.schedule.block_lists;
  const int list = lists.list_of(tile.sequence.index, tile.kv_head, tile.first_slab / C::kSlabs);
  return ~keys_seen_by_list(lists, list)[block.first_key() / kWordKeys + lane_index()];
}

template <int Keys, int Channels>
FOVEAL_DEVICE void zero_unseen_rows(SharedTile<Keys, Channels>& values, uint32_t own_word) {
#pragma unroll 1
  for (int word = 0; word < Keys / kWordKeys; ++word) {
    if ((__shfl_sync(kWholeWarp, own_word, word) >> lane_index() & 1) == 0) continue;
#pragma unroll 1
    for (int piece = lane_index(); piece < lane_index() + 8; ++piece) {
      for (auto& panel : values.panels)
        reinterpret_cast<uint4*>(panel[word * kWordKeys + lane_index()])[piece % 8] = {};
    }
  }
}

template <class C>
FOVEAL_DEVICE void load_values(const TmaArguments& args, Storage<C>& shared) {
  const Problem& p = args.problem;
  uint32_t tails = 0;
  for_each_block<C, false>(
      args, shared, [&](const Tile& tile, const auto& block, Cursor<C::kKeyStages> at) {
        const int first_key = block.first_key();
        const KeyRange written = written_rows(p, tile, first_key);
        const uint32_t unseen = unseen_keys<C>(args, tile, block);
        // Past the end of a dense array TMA writes the zeros itself.
        const bool has_tail = ((p.kv_lengths || p.kv_offsets || p.key_ranges) &&
                               !is_whole_block<C::kKeys>(written)) ||
                              (block.is_partial() && __any_sync(kWholeWarp, unseen != 0));
        Barrier& full = shared.value_ring.full[at.stage];
        load_block(shared.values[at.stage].rows, shared.value_ring, at,
                   has_tail ? shared.tail_landed : full, args.v, args, tile, first_key,
                   first_box_slot<C::kKeys>(args, tile, first_key));
        if (has_tail) {
          shared.tail_landed.wait(tails++ % 2);
          if (block.is_partial()) zero_unseen_rows(shared.values[at.stage].rows, unseen);
          for (auto& panel : shared.values[at.stage].rows.panels) zero_rows_outside(panel, written);
          if (elected()) full.arrive();
        }
      });
}

/// Takes the place of `load_keys` or `load_values` for small pages.
template <class C, bool OfKeys>
FOVEAL_DEVICE void gather_blocks(const TmaArguments& args, Storage<C>& shared) {
  const Problem& p = args.problem;
  auto& ring = OfKeys ? shared.key_ring : shared.value_ring;
  RowGatherer<C::kKeys == 64 || C::kSlabs == 1 ? C::kKeys / kWarpSize : 1> rows;
  int stage_in_flight = -1;
  const auto finish_copies = [&] {
    if (C::kFencesGathers || stage_in_flight < 0) return;
    await_copies<0>();
    fence_async_proxy();
    __syncwarp();
    if (elected()) ring.full[stage_in_flight].arrive();
    stage_in_flight = -1;
  };
  const auto gather = [&](const Tile& tile, const auto& block, Cursor<C::kKeyStages> at) {
    const int first_key = block.first_key();
    const int kv_head = tile.kv_head;
    if (first_key == tile.first_key) rows = {args, tile, first_key};
    ring.await_empty(at);
    if constexpr (OfKeys) {
      rows.copy(shared.keys[at.stage], p.k, kv_head, 2 * p.d, args, first_key, block.next_key(),
                finish_copies);
    } else {
      rows.copy(shared.values[at.stage].rows, p.v, kv_head, 2 * p.dv, args, first_key,
                block.next_key(), finish_copies);
    }
    if constexpr (C::kFencesGathers) return announce_rows(ring.full[at.stage]);
    commit_copies();
    stage_in_flight = at.stage;
    // With slots to spare, the copies land while the next block's addresses are worked out.
    if (C::kKeyStages <= 2 || block.is_last()) finish_copies();
  };
  for_each_block<C, OfKeys>(args, shared, gather);
}

}  // namespace foveal::cuda::sm90
