// The producer warps for an fp8 cache. Preparing the blocks takes two of them, so one draws the
// tiles and loads both keys and values.
#pragma once

#include "cuda/sm90/producer.cuh"

namespace foveal::cuda::sm90 {

template <class C>
FOVEAL_DEVICE void load_fp8_block(const TmaArguments& args, Storage<C>& shared, const Tile& tile,
                                  int first_key, Cursor<C::kKeyStages> at) {
  // Codes that will be widened go to the second panel.
  constexpr bool kWidens = C::kFp8 == Fp8::cache;
  auto& keys = shared.keys[at.stage].template part<kPanelChannels>(kWidens ? 1 : 0);
  auto& values = shared.values[at.stage].rows.template part<kPanelChannels>(kWidens ? 1 : 0);
  auto& key_ring = C::kHasOneRing ? shared.value_ring : shared.key_ring;
  Barrier& keys_landed = (C::kHasOneRing ? shared.values_landed : shared.keys_landed)[at.stage];
  const Slot slot = first_box_slot<C::kKeys>(args, tile, first_key);
  load_block(keys, key_ring, at, keys_landed, args.k, args, tile, first_key, slot);
  load_block(values, shared.value_ring, at, shared.values_landed[at.stage], args.v, args, tile,
             first_key, slot);
}

template <class C>
FOVEAL_DEVICE void draw_and_load(const TmaArguments& args, Storage<C>& shared) {
  TileWalk walk(args.problem, args.schedule);
  Tile tile;
  Cursor<C::kKeyStages> at;
  for (Cursor<kTileStages> tile_at;; tile_at.advance()) {
    if (!walk.next(tile)) tile.blocks = 0;
    shared.publish_tile(tile_at, tile);
    if (tile.blocks == 0) return;
    await_previous_kernel();
    for (KeyBlocks<C::kKeys> block(tile); block; block.advance(), at.advance()) {
      load_fp8_block(args, shared, tile, block.first_key(), at);
    }
  }
}

/// Warp 0 widens keys and warp 1 values.
template <class C>
requires(C::kFp8 == Fp8::cache) FOVEAL_DEVICE
    void prepare_blocks(const Problem& p, Storage<C>& shared, int warp) {
  const bool is_keys = warp == 0;
  for_each_block<C, false>(shared, [&](const Tile& tile, int first_key, Cursor<C::kKeyStages> at) {
    const KeyRange written = written_rows(p, tile, first_key);
    const bool is_whole = uniform(is_whole_block<C::kKeys>(written));
    (is_keys ? shared.keys_landed : shared.values_landed)[at.stage].wait(at.parity);
    auto& block = is_keys ? shared.keys[at.stage] : shared.values[at.stage].rows;
    if (!is_whole) zero_rows_outside(block.panels[1], written);
    widen_block(block);
    if (elected()) (is_keys ? shared.key_ring : shared.value_ring).full[at.stage].arrive();
  });
}

/// Two warps transpose the values.
template <class C>
requires(C::kFp8 == Fp8::all) FOVEAL_DEVICE
    void prepare_blocks(const Problem& p, Storage<C>& shared, int warp) {
  constexpr int kPreparersBarrier = 1;
  constexpr uint32_t kOnes = 0x38383838;
  for (auto& slot : shared.values) {
    reinterpret_cast<uint4*>(&slot.ones)[warp * kWarpSize + lane_index()] = {kOnes, kOnes, kOnes,
                                                                             kOnes};
  }
  for_each_block<C, false>(shared, [&](const Tile& tile, int first_key, Cursor<C::kKeyStages> at) {
    const KeyRange written = written_rows(p, tile, first_key);
    const bool is_whole = uniform(is_whole_block<C::kKeys>(written));
    shared.values_landed[at.stage].wait(at.parity);
    auto& block = shared.values[at.stage].rows;
    if (!is_whole) {
      zero_rows_outside(block.panels[0], written);
      sync_named<2 * kWarpSize>(kPreparersBarrier);
    }
    transpose_values(block, warp);
    if (elected()) shared.value_ring.full[at.stage].arrive();
  });
}

}  // namespace foveal::cuda::sm90
