// The producer warps that draw tiles, load keys and load values.
#pragma once

#include "cuda/sm90/corners.cuh"
#include "cuda/sm90/storage.cuh"

namespace foveal::cuda::sm90 {

/// Fetches the first block into L2, which is harmless even while the previous kernel writes it.
/// More would still be on their way when they are loaded, and be read twice.
template <class C>
FOVEAL_DEVICE void prefetch_tile(const Arguments& args, const Tile& tile) {
  if (!elected()) return;
  const Slot slot = key_slot(args.problem, tile.sequence, tile.first_key);
  constexpr int kPerUnit = C::kFp8 == Fp8::none ? 1 : 2;
  prefetch_rows<C::kD / kPerUnit>(args.k, {slot.outer, slot.token, tile.kv_head});
  prefetch_rows<C::kDv / kPerUnit>(args.v, {slot.outer, slot.token, tile.kv_head});
}

template <class C>
FOVEAL_DEVICE void draw_tiles(const Arguments& args, Storage<C>& shared) {
  TileWalk walk(args.problem, args.schedule);
  Tile tile;
  Cursor<1> wanted_at;
  bool is_first = true;
  for (Cursor<kTileStages> at;; at.advance(), wanted_at.advance()) {
    if (!walk.next(tile)) tile.blocks = 0;
    shared.publish_tile(at, tile);
    if (tile.blocks == 0) return;
    if (is_first && !args.problem.is_ragged()) prefetch_tile<C>(args, tile);
    is_first = false;
    if (args.schedule.counter != nullptr) shared.tile_wanted.wait(wanted_at.parity);
  }
}

/// Waits for a free slot and copies a block of keys or values into it, a box a lane.
template <int Keys, int Channels, int Stages>
FOVEAL_DEVICE void load_block(SharedTile<Keys, Channels>& to, Ring<Stages>& ring, Cursor<Stages> at,
                              Barrier& landed, const CUtensorMap& map, const Arguments& args,
                              const Tile& tile, int first_key) {
  int row = lane_index() * args.box_keys;
  // The page table is read while the slot is still in use.
  Slot slot = row < Keys ? box_slot(args, tile, first_key + row) : Slot{};
  ring.await_empty(at);
  if (lane_index() == 0) landed.arrive_expecting(sizeof(to));
  while (row < Keys) {
    copy_rows(to, row, map, {slot.outer, slot.token, tile.kv_head}, landed, tile.is_only_reader);
    row += kWarpSize * args.box_keys;
    if (row < Keys) slot = box_slot(args, tile, first_key + row);
  }
  __syncwarp();
}

/// Calls `load(tile, first_key, slot)` on every block. The key loader's walk asks for the next
/// tile.
template <class C, bool AsksForTiles, class Load>
FOVEAL_DEVICE void for_each_block(Storage<C>& shared, Load load) {
  constexpr int kBlocksOfNotice = (C::kSlabs > 1 ? 512 : 256) / C::kKeys;
  Cursor<kTileStages> tile_at;
  Cursor<C::kKeyStages> at;
  while (const int blocks = shared.await_tile(tile_at)) {
    const Tile& tile = shared.tiles[tile_at.stage];
    for (int block = 0; block < blocks; ++block, at.advance()) {
      if (AsksForTiles && block == max(blocks - kBlocksOfNotice, 0) && elected())
        shared.tile_wanted.arrive();
      load(tile, tile.first_key + block * C::kKeys, at);
    }
    shared.release_tile(tile_at);
  }
}

/// Loads fp8 keys or values, and widens each block two loads later, by when it has landed.
template <class C, bool IsKeys, class SlotOf>
FOVEAL_DEVICE void load_and_widen(const Arguments& args, Storage<C>& shared, SlotOf slot_of) {
  constexpr int kLag = 2;
  static_assert(kLag + 2 <= C::kKeyStages, "the consumers hold two slots");
  auto& ring = IsKeys ? shared.key_ring : shared.value_ring;
  auto& inbox = IsKeys ? shared.fp8_keys : shared.fp8_values;
  Cursor<C::kKeyStages> oldest;
  int pending = 0;
  const auto widen_all_but = [&](int kept) {
#pragma unroll 1
    for (; pending > kept; --pending, oldest.advance()) {
      inbox.landed[oldest.stage].wait(oldest.parity);
      widen_block(slot_of(oldest.stage));
      if (const int valid_rows = inbox.valid_rows[oldest.stage]; !IsKeys && valid_rows < C::kKeys) {
        for (auto& panel : slot_of(oldest.stage).panels) zero_rows(panel, valid_rows);
      }
      if (elected()) ring.full[oldest.stage].arrive();
    }
  };
  for_each_block<C, IsKeys>(shared, [&](const Tile& tile, int first_key, Cursor<C::kKeyStages> at) {
    inbox.valid_rows[at.stage] = tile.sequence.keys - first_key;
    load_block(slot_of(at.stage).template part<kPanelChannels>(1), ring, at, inbox.landed[at.stage],
               IsKeys ? args.k : args.v, args, tile, first_key);
    ++pending;
    widen_all_but(kLag);
  });
  widen_all_but(0);
}

template <class C>
FOVEAL_DEVICE void load_keys(const Arguments& args, Storage<C>& shared) {
  if constexpr (C::kFp8 == Fp8::cache) {
    load_and_widen<C, true>(
        args, shared, [&](int stage) -> auto& { return shared.keys[stage]; });
  } else {
    for_each_block<C, true>(shared, [&](const Tile& tile, int first_key, Cursor<C::kKeyStages> at) {
      load_block(shared.keys[at.stage], shared.key_ring, at, shared.key_ring.full[at.stage], args.k,
                 args, tile, first_key);
    });
  }
}

/// A block's bias shares its values' slot, which is the one in use during the softmax.
template <class C>
FOVEAL_DEVICE void load_bias(const Arguments& args, Storage<C>& shared, const Tile& tile,
                             int first_key, Cursor<C::kKeyStages> at) {
  const Tiling& tiling = args.schedule.tiling;
  Barrier& landed = shared.value_ring.full[at.stage];
  shared.value_ring.await_empty(at);
  if (elected()) {
    landed.expect(tile.slabs * args.slab_bytes<C::kKeys>());
    for (int slab = tile.first_slab; slab < tile.first_slab + tile.slabs; ++slab) {
      copy_rows(shared.values[at.stage].bias[slab - tile.first_slab], 0, args.bias,
                {tile.sequence.index, tiling.first_query(slab),
                 tiling.first_head(tile.kv_head, slab), first_key},
                landed);
    }
  }
  __syncwarp();
}

template <class C>
FOVEAL_DEVICE void load_values(const Arguments& args, Storage<C>& shared) {
  const auto slot_of = [&](int stage) -> auto& { return shared.values[stage].rows; };
  if constexpr (C::kFp8 != Fp8::none) {
    load_and_widen<C, false>(args, shared, slot_of);
  } else {
    const Problem& p = args.problem;
    uint32_t tails = 0;
    for_each_block<C, false>(
        shared, [&](const Tile& tile, int first_key, Cursor<C::kKeyStages> at) {
          const int valid_rows = tile.sequence.keys - first_key;
          // What follows a sequence may be NaN, which even a weight of zero would let through.
          const bool has_tail = (p.kv_lengths || p.kv_offsets) && valid_rows < C::kKeys;
          Barrier& full = shared.value_ring.full[at.stage];
          if constexpr (C::kScores == Scores::biased) load_bias(args, shared, tile, first_key, at);
          load_block(slot_of(at.stage), shared.value_ring, at, has_tail ? shared.tail_landed : full,
                     args.v, args, tile, first_key);
          if (has_tail) {
            shared.tail_landed.wait(tails++ % 2);
            for (auto& panel : slot_of(at.stage).panels) zero_rows(panel, valid_rows);
            if (elected()) full.arrive();
          }
        });
  }
}

}  // namespace foveal::cuda::sm90
