// The producer warps for an fp8 cache. Preparing the blocks takes two of them, so one draws the
// tiles and loads both keys and values.
#pragma once

#include "cuda/schedule/key_blocks.cuh"
#include "cuda/schedule/tile_walk.cuh"
#include "cuda/sm90/producer.cuh"

namespace foveal::cuda::sm90 {

template <class C, bool Gathers>
FOVEAL_DEVICE void load_fp8_block(const TmaArguments& args, Storage<C>& shared, const Tile& tile,
                                  int first_key, Cursor<C::kKeyStages> at) {
  // Codes that will be widened go to the second panel of each pair that they will fill.
  constexpr int kStep = C::kFp8 == Fp8::cache ? 2 : 1;
  constexpr int kFirst = kStep - 1;
  auto& keys = shared.keys[at.stage];
  auto& values = shared.values[at.stage].rows;
  auto& key_ring = C::kHasOneRing ? shared.value_ring : shared.key_ring;
  Barrier& keys_landed = (C::kHasOneRing ? shared.values_landed : shared.keys_landed)[at.stage];
  Barrier& values_landed = shared.values_landed[at.stage];
  if (!Gathers) {
    const Slot slot = first_box_slot<C::kKeys>(args, tile, first_key);
    load_block<kFirst, kStep>(keys, key_ring, at, keys_landed, args.k, args, tile, first_key, slot);
    load_block<kFirst, kStep>(values, shared.value_ring, at, values_landed, args.v, args, tile,
                              first_key, slot);
    return;
  }
  const Problem& p = args.problem;
  RowGatherer<> rows(args, tile, first_key);
  key_ring.await_empty(at);
  rows.copy<kFirst, kStep>(keys, p.k, tile.kv_head, p.d, args, first_key, first_key, [] {});
  announce_rows(keys_landed);
  shared.value_ring.await_empty(at);
  rows.copy<kFirst, kStep>(values, p.v, tile.kv_head, p.dv, args, first_key, first_key, [] {});
  announce_rows(values_landed);
}

template <class C>
FOVEAL_DEVICE void draw_and_load(const TmaArguments& args, Storage<C>& shared) {
  TileWalk<C::kWalk> walk(args.problem, args.schedule);
  Tile tile;
  Cursor<C::kKeyStages> at;
  for (Cursor<kTileStages> tile_at;; tile_at.advance()) {
    if (!walk.next(tile)) tile.blocks = 0;
    shared.publish_tile(tile_at, tile);
    if (tile.blocks == 0) return;
    await_previous_kernel();
    KeyBlocks<C::kKeys> block(args.schedule, tile);
    for (; block && args.gathers; block.advance(), at.advance()) {
      load_fp8_block<C, true>(args, shared, tile, block.first_key(), at);
    }
    for (; block; block.advance(), at.advance()) {
      load_fp8_block<C, false>(args, shared, tile, block.first_key(), at);
    }
  }
}

/// Warp 0 widens keys and warp 1 values.
template <class C>
requires(C::kFp8 == Fp8::cache) FOVEAL_DEVICE
    void prepare_blocks(const TmaArguments& args, Storage<C>& shared, int warp) {
  const bool is_keys = warp == 0;
  for_each_block<C, false>(
      args, shared, [&](const Tile& tile, const auto& block, Cursor<C::kKeyStages> at) {
        const int first_key = block.first_key();
        const KeyRange written = written_rows(args.problem, tile, first_key);
        const bool is_whole = uniform(is_whole_block<C::kKeys>(written));
        (is_keys ? shared.keys_landed : shared.values_landed)[at.stage].wait(at.parity);
        auto& rows = is_keys ? shared.keys[at.stage] : shared.values[at.stage].rows;
#pragma unroll 1
        for (int pair = 0; pair < C::kD / kFp8Channels; ++pair) {
          auto& part = rows.template part<kFp8Channels>(pair);
          if (!is_whole) zero_rows_outside(part.panels[1], written);
          widen_block(part);
        }
        if (elected()) (is_keys ? shared.key_ring : shared.value_ring).full[at.stage].arrive();
      });
}

/// Two warps transpose the values.
template <class C>
requires(C::kFp8 == Fp8::all) FOVEAL_DEVICE
    void prepare_blocks(const TmaArguments& args, Storage<C>& shared, int warp) {
  constexpr int kPreparersBarrier = 1;
  constexpr uint32_t kOnes = 0x38383838;
  for (auto& slot : shared.values) {
    reinterpret_cast<uint4*>(&slot.ones)[warp * kWarpSize + lane_index()] = {kOnes, kOnes, kOnes,
                                                                             kOnes};
  }
  for_each_block<C, false>(args, shared,
                           [&](const Tile& tile, const auto& block, Cursor<C::kKeyStages> at) {
                             const int first_key = block.first_key();
                             const KeyRange written = written_rows(args.problem, tile, first_key);
                             const bool is_whole = uniform(is_whole_block<C::kKeys>(written));
                             shared.values_landed[at.stage].wait(at.parity);
                             auto& rows = shared.values[at.stage].rows;
                             if (!is_whole) {
                               zero_rows_outside(rows.panels[0], written);
                               sync_named<2 * kWarpSize>(kPreparersBarrier);
                             }
                             transpose_values(rows, warp);
                             if (elected()) shared.value_ring.full[at.stage].arrive();
                           });
}

}  // namespace foveal::cuda::sm90
