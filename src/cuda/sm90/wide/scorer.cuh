// The warpgroup that computes S = Q K^T and turns it into P.
#pragma once

#include "cuda/schedule/key_blocks.cuh"
#include "cuda/sm90/fp8.cuh"
#include "cuda/sm90/wide/output.cuh"
#include "cuda/sm90/wide/storage.cuh"
#include "cuda/softmax/online_softmax.cuh"
#include "cuda/softmax/scores.cuh"
#include "cuda/tma/gathered_rows.cuh"

namespace foveal::cuda::sm90::wide {

template <class T, Loads Kind, bool Transforms>
class Scorer {
 public:
  FOVEAL_DEVICE Scorer(const WideArguments& args, Storage& shared, int warp)
      : args_(args), p_(args.problem), shared_(shared), warp_(warp) {}

  FOVEAL_DEVICE void run() {
    zero_what_is_never_loaded();
    Cursor<kTileStages> tile_at;
    while (shared_.await_tile(tile_at) > 0) {
      score_tile(shared_.tiles[tile_at.stage]);
      shared_.release_tile(tile_at);
    }
  }

 private:
  static constexpr bool kGathers = Kind != Loads::boxes;

  /// The panels that a smaller head lacks are multiplied all the same.
  FOVEAL_DEVICE void zero_what_is_never_loaded() {
    zero_idle_rows(shared_.queries, warp_ * 16, args_.schedule.tiling.used_slab_rows());
#pragma unroll 1
    for (int panel = ceil_div(p_.d, kPanelChannels) + warp_; panel < kHalves * kHalfPanels;
         panel += kWarpgroupWarps) {
      zero_rows_outside(shared_.queries.panels[panel], {});
      zero_rows_outside(shared_.buffers[0].panels[panel], {});
      if (args_.shares_values) zero_rows_outside(shared_.buffers[1].panels[panel], {});
    }
    sync_named<kWarpgroupThreads>(kScorerBarrier);
  }

  FOVEAL_DEVICE void score_tile(const Tile& tile) {
    const int first_row = rank_in_cluster() * kSlabRows + warp_ * 16;
    const Row rows[2] = {row_of(args_.schedule.tiling, tile, first_row + row_in_warp(0)),
                         row_of(args_.schedule.tiling, tile, first_row + row_in_warp(1))};
    const KeyRange visible[2] = {visible_keys(p_, tile, rows[0]), visible_keys(p_, tile, rows[1])};
    OnlineSoftmax softmax(args_.general_scores ? 1 : p_.scale, kProbRange<T>);
    const bool has_scale = may_have_head_scales(Kind, Transforms) && args_.has_head_scales;
    const float key_scale = has_scale ? cache_scale(p_, p_.k, tile.sequence, tile.kv_head) : 1;
    shared_.query_ring.await_full(query_at_);

    for (KeyBlocks<kKeys> block(args_.schedule, tile); block; block.advance()) {
      const int first_key = block.first_key();
      if (Transforms && block.is_last()) prefetch_transform(p_, tile, rows[0]);
      const uint2 listed = multiply_keys();  // S = Q K^T

      if (block.is_last()) shared_.query_ring.release(query_at_);
      if (has_scale) scores_.scale_rows({key_scale, key_scale});
      if (args_.general_scores)
        apply_score_options<T>(scores_, p_, tile.sequence, rows, first_key, DenseReads(p_));
      hide_outside(scores_, visible, first_key);
      if constexpr (kGathers) hide_unlisted(scores_, listed);

      Operand<T, kKeys> probs;
      Corrections corrections;
      softmax.update(scores_, probs, corrections);  // P = exp(S - m)

      hand_over(probs, corrections, softmax, block.is_last());
    }
  }

  /// Starts on a block's first half while the second lands. Returns which of its keys count.
  FOVEAL_DEVICE uint2 multiply_keys() {
    const Block& keys = shared_.buffers[key_at_.stage];
    scores_.clear();
    FOVEAL_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      if constexpr (widens(Kind)) {
        shared_.widened[half][key_at_.stage].wait(key_at_.parity);
      } else {
        shared_.halves[half].await_full(key_at_);
      }
      if constexpr (Kind == Loads::rows) fence_async_proxy();
      start_panels<kHalfPanels>(keys, half * kHalfPanels);
    }
    if (p_.d > kMaxDv) start_panels<1>(keys, kHalves * kHalfPanels);
    const uint2 listed = kGathers ? shared_.listed[key_at_.stage] : uint2{};
    // Keys that are values too are freed by the accumulators.
    await_products<1>();
    if (!args_.shares_values) shared_.release_half(0, key_at_, args_.cluster_size);
    await_product<0>(scores_);
    if (!args_.shares_values) shared_.release_half(1, key_at_, args_.cluster_size);
    advance_block(key_at_, args_);
    return listed;
  }

  template <int Count>
  FOVEAL_DEVICE void start_panels(const Block& keys, int first_panel) {
    begin_product(scores_);
    FOVEAL_UNROLL
    for (int n = 0; n < Count * kPanelChannels; n += 16) {
      const int channel = first_panel * kPanelChannels + n;
      Wgmma<T, kKeys>::template issue<false, true>(scores_, shared_.queries.channel_slice(channel),
                                                   keys.channel_slice(channel));
    }
    end_product();
  }

  FOVEAL_DEVICE void hand_over(const Operand<T, kKeys>& probs, Corrections corrections,
                               const OnlineSoftmax& softmax, bool is_last) {
    Handoff& handoff = shared_.handoffs[warp_];
    const int quad = lane_index() / 4;
    shared_.handoff_rings[warp_].await_empty(handoff_at_);
    FOVEAL_UNROLL
    for (int i = 0; i < kKeys / 16; ++i) {
      const uint32_t* pairs = &probs.pairs[i * 4];
      handoff.probs[i][lane_index()] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
    handoff.corrections[quad] = corrections.factors;
    if (is_last) {
      handoff.totals[quad][0] = softmax.stats(0);
      handoff.totals[quad][1] = softmax.stats(1);
    }
    __syncwarp();
    if (elected()) shared_.handoff_rings[warp_].full[0].arrive();
    handoff_at_.advance();
  }

  const WideArguments& args_;
  const Problem& p_;
  Storage& shared_;
  const int warp_;

  Cursor<1> query_at_;
  Cursor<kBuffers> key_at_;
  Cursor<1> handoff_at_;
  Fragment<kKeys> scores_;
};

}  // namespace foveal::cuda::sm90::wide
