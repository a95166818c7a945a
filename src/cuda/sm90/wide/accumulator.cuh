// A warpgroup that sums one half of the values' channels.
#pragma once

#include "cuda/schedule/key_blocks.cuh"
#include "cuda/sm90/wide/fp8_rows.cuh"
#include "cuda/sm90/wide/output.cuh"

namespace foveal::cuda::sm90::wide {

template <class T, Loads Kind, bool Transforms>
class Accumulator {
 public:
  FOVEAL_DEVICE Accumulator(const WideArguments& args, Storage& shared, int warp)
      : args_(args),
        p_(args.problem),
        shared_(shared),
        half_(warp / kWarpgroupWarps),
        warp_(warp % kWarpgroupWarps),
        value_at_{args.shares_values ? 0 : 1} {}

  FOVEAL_DEVICE void run() {
    Cursor<kTileStages> tile_at;
    while (shared_.await_tile(tile_at) > 0) {
      const Tile& tile = shared_.tiles[tile_at.stage];
      const KeyRange keys = written_rows(p_, tile, 0);
      const int first_written = uniform(keys.lo);
      const int end_written = uniform(keys.hi);
      output_.clear();
      if constexpr (kWidens) widen_share(value_at_);
      for (KeyBlocks<kKeys> block(args_.schedule, tile); block; block.advance()) {
        const bool is_last = block.is_last();
        const KeyRange written{first_written - block.first_key(), end_written - block.first_key()};
        if constexpr (!kWidens) shared_.halves[half_].await_full(value_at_);
        // Values that are keys too have passed the scorers' fence.
        if (Kind == Loads::rows && !args_.shares_values) fence_async_proxy();
        take_probs();
        await_pingpong_turn();
        if (!is_last) release_handoff();
        if (Kind == Loads::boxes && !is_whole_block<kKeys>(written)) zero_values_outside(written);
        multiply_values();  // O += P V
        pass_pingpong_turn();
        if (kWidens && !is_last) widen_share(value_at_.next());
        await_output();
      }

      const RowStats(&kept)[2] = shared_.handoffs[warp_].totals[lane_index() / 4];
      const RowStats totals[2] = {kept[0], kept[1]};
      release_handoff();
      if (may_have_head_scales(Kind, Transforms) && args_.has_head_scales) {
        // An empty row stays 0, whatever the scale of a sequence with no keys holds.
        const float scale = cache_scale(p_, p_.v, tile.sequence, tile.kv_head);
        output_.scale_rows({totals[0].sum == 0 ? 0 : scale, totals[1].sum == 0 ? 0 : scale});
      }
      finish(tile, totals);
      shared_.release_tile(tile_at);
    }
  }

 private:
  static constexpr bool kWidens = widens(Kind);

  FOVEAL_DEVICE void widen_share(Cursor<kBuffers> at) {
    const int panel = half_ * kHalfPanels + warp_;
    shared_.halves[half_].await_full(at);
    if constexpr (Kind == Loads::mixed_rows) {
      widen_mixed_panel(shared_.buffers[at.stage], panel);
    } else if constexpr (Kind == Loads::fp8_rows) {
      widen_fp8_panel<T>(args_, shared_.buffers[at.stage], panel);
    }
    fence_async_proxy();
    __syncwarp();
    if (elected()) shared_.widened[half_][at.stage].arrive();
  }

  FOVEAL_DEVICE Share share() const {
    return {rank_in_cluster() * kSlabRows + warp_ * 16, half_, kHalves};
  }

  FOVEAL_DEVICE void finish(const Tile& tile, const RowStats (&totals)[2]) {
    // The shuffles keep the addresses from being worked out early and spilled around the loop.
    const Share own{uniform(share().first_row), uniform(half_), kHalves};
    if constexpr (Transforms) {
      end_tile(output_, totals, p_, args_.schedule, tile, own,
               [&](const Row(&rows)[2], const float(&factors)[2]) {
                 store_transformed<T>(output_, p_, tile, rows, factors, own.part * kHalfChannels);
               });
    } else {
      finish_rows<T>(output_, totals, p_, args_.schedule, tile, own);
    }
  }

  FOVEAL_DEVICE void take_probs() {
    const Handoff& handoff = shared_.handoffs[warp_];
    shared_.handoff_rings[warp_].await_full(handoff_at_);
    const float2 factors = handoff.corrections[lane_index() / 4];
    FOVEAL_UNROLL
    for (int i = 0; i < kKeys / 16; ++i) {
      const uint4 pairs = handoff.probs[i][lane_index()];
      memcpy(&probs_.pairs[i * 4], &pairs, sizeof(pairs));
    }
    if (__any_sync(kWholeWarp, factors.x != 1 || factors.y != 1))
      output_.scale_rows({factors.x, factors.y});
  }

  FOVEAL_DEVICE void release_handoff() {
    __syncwarp();
    shared_.handoff_rings[warp_].release(handoff_at_);
  }

  FOVEAL_DEVICE void zero_values_outside(KeyRange written) {
    // Once all warps have their probabilities, nothing reads these rows as keys any more.
    sync_named<kWarpgroupThreads>(kFirstHalfBarrier + half_);
    zero_rows_outside(shared_.buffers[value_at_.stage].panels[half_ * kHalfPanels + warp_],
                      written);
    sync_named<kWarpgroupThreads>(kFirstHalfBarrier + half_);
  }

  /// Where the products are the limit, the first half's goes first. Its buffer is then free sooner,
  /// and the next keys are multiplied from that half on.
  FOVEAL_DEVICE bool takes_turns() const {
    return Kind == Loads::rows || (Kind == Loads::boxes && args_.cluster_size > 1);
  }
  FOVEAL_DEVICE void await_pingpong_turn() const {
    if (takes_turns() && half_ == 1) sync_named<kHalves * kWarpgroupThreads>(kTurnBarrier);
  }
  FOVEAL_DEVICE void pass_pingpong_turn() const {
    if (takes_turns() && half_ == 0) arrive_named<kHalves * kWarpgroupThreads>(kTurnBarrier);
  }

  FOVEAL_DEVICE void multiply_values() {
    start_output<kHalfChannels / 2>(
        output_, probs_, shared_.buffers[value_at_.stage].template part<kHalfChannels>(half_));
  }

  FOVEAL_DEVICE void await_output() {
    await_product<0>(output_);
    shared_.release_half(half_, value_at_, args_.cluster_size);
    advance_block(value_at_, args_);
  }

  const WideArguments& args_;
  const Problem& p_;
  Storage& shared_;
  const int half_;
  const int warp_;

  Cursor<kBuffers> value_at_;
  Cursor<1> handoff_at_;
  Operand<T, kKeys> probs_;
  Fragment<kHalfChannels> output_;
};

}  // namespace foveal::cuda::sm90::wide
