// A consumer warpgroup of the warp-specialized kernel: the attention of one slab of each tile.
//
// A step issues S = Q K^T for block j together with O += P V for block j - 1. The warpgroups take
// turns at that (ping-pong), so each one's softmax runs under the products of the others:
//
//     warpgroup 0   | QK(j) PV(j-1) |  softmax(j)   | QK(j+1) PV(j) | softmax(j+1)  |
//     warpgroup 1   | softmax(j-1)  | QK(j) PV(j-1) |  softmax(j)   | QK(j+1) PV(j) |
//
// Q stays in shared memory and every exponential goes to the special-function unit: Q in registers
// and a polynomial for a share of them are both slower on an H100.
#pragma once

#include "cuda/epilogue/epilogue.cuh"
#include "cuda/schedule/key_blocks.cuh"
#include "cuda/sm90/kernels.hpp"
#include "cuda/sm90/storage.cuh"
#include "cuda/softmax/dropout.cuh"
#include "cuda/softmax/online_softmax.cuh"
#include "cuda/softmax/scores.cuh"

namespace foveal::cuda::sm90 {

template <class C>
class Consumer {
 public:
  FOVEAL_DEVICE Consumer(const TmaArguments& args, Storage<C>& shared, int warp)
      : args_(args),
        p_(args.problem),
        schedule_(args.schedule),
        shared_(shared),
        slab_(warp / kWarpgroupWarps),
        first_row_(warp * 16) {
    for (auto& slabs : shared.queries)
      zero_idle_rows(slabs[slab_], first_row_ % kSlabRows, schedule_.tiling.used_slab_rows());
    if (slab_ == C::kSlabs - 1) pass_pingpong_turn();
  }

  FOVEAL_DEVICE void run() {
    while (find_tile()) {
      open_tile(tile_at_);
      first_step();  // S = Q K^T
      for (bool has_next = true; has_next;) {
        OnlineSoftmax softmax = kHasFp8 ? OnlineSoftmax(dot_scales_.units, kRange)
                                        : OnlineSoftmax(plain_scale(), kRange);
        output_.clear();
        while (true) {
          finish_scores();                           // S = options(S), and -inf where hidden
          softmax.update(scores_, probs_, output_);  // P = exp(S - m)
          if constexpr (C::kDrops) dropout_.apply<C::kKeys>(p_.dropout, probs_, block_.first_key());

          if (block_.is_last()) break;
          block_.advance();
          fetch_mask();
          step();  // O += P V, and the next S = Q K^T
        }

        // The next tile's first keys can share a step with this tile's last values.
        has_next = C::kOverlapsTiles && await_tile(tile_at_.next()) == Work::some;
        if (has_next) {
          open_tile(tile_at_.next());
          step();
        } else {
          last_step();
        }
        close_tile({softmax.stats(0), softmax.stats(1)});  // O /= row sum
      }
    }
  }

 protected:
  using T = typename C::T;
  static constexpr bool kHasFp8 = C::kFp8 != Fp8::none;
  static constexpr ProbRange kRange =
      std::is_same_v<typename C::Factor, Half> ? ProbRange::f16 : ProbRange::wide;
  static constexpr bool kIsListed = C::BlockCursor::kCanSkip;
  /// With three or more warpgroups, each is ready before its turn, and can wait for V meanwhile.
  static constexpr bool kHasSlack = C::kSlabs > 2;
  static constexpr int kFirstPingPongBarrier = 1;

  enum class Work { ended, none, some };

  FOVEAL_DEVICE void step() {
    shared_.key_ring.await_full(key_at_);
    if constexpr (kHasSlack) shared_.value_ring.await_full(value_at_);
    fence_gathered_rows();
    await_pingpong_turn();
    multiply_keys();
    if constexpr (!kHasSlack) {
      shared_.value_ring.await_full(value_at_);
      fence_gathered_rows();
    }
    multiply_values();
    pass_pingpong_turn();
    await_scores<1>();
    await_output();
  }

  FOVEAL_DEVICE void first_step() {
    shared_.key_ring.await_full(key_at_);
    fence_gathered_rows();
    await_pingpong_turn();
    multiply_keys();
    pass_pingpong_turn();
    await_scores<0>();
  }

  FOVEAL_DEVICE void last_step() {
    shared_.value_ring.await_full(value_at_);
    fence_gathered_rows();
    multiply_values();
    await_output();
  }

  FOVEAL_DEVICE void fence_gathered_rows() const {
    if (C::kFencesGathers && args_.gathers) fence_async_proxy();
  }

  FOVEAL_DEVICE Work await_tile(Cursor<kTileStages> at) {
    if (shared_.await_tile(at) == 0) return Work::ended;
    block_ = typename C::BlockCursor(schedule_, shared_.tiles[at.stage]);
    return slab_ < uniform(shared_.tiles[at.stage].slabs) ? Work::some : Work::none;
  }

  /// Lets the tiles go by that have no rows for this warpgroup.
  FOVEAL_DEVICE bool find_tile() {
    Work work;
    while ((work = await_tile(tile_at_)) == Work::none) {
      query_at_.advance();
      shared_.query_rings[slab_].skip(output_at_);
      for (; block_; block_.advance()) {
        await_pingpong_turn();
        pass_pingpong_turn();
        if constexpr (!C::kHasOneRing) shared_.key_ring.skip(key_at_);
        shared_.value_ring.skip(value_at_);
      }
      shared_.release_tile(tile_at_);
    }
    return work == Work::some;
  }

  FOVEAL_DEVICE void open_tile(Cursor<kTileStages> at) {
    tile_ = &shared_.tiles[at.stage];

    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      rows_[row] = row_of(schedule_.tiling, *tile_, first_row_ + row_in_warp(row));
      visible_[row] = visible_keys(p_, *tile_, rows_[row]);
    }
    seen_by_all_ = seen_by_all(visible_);
    if constexpr (kIsListed)
      mask_ = MaskBits<C::kKeys>(schedule_.block_lists, tile_->sequence, rows_);
    fetch_mask();
    if constexpr (C::kDrops) dropout_ = RowDropout(p_.dropout, tile_->sequence, rows_);
    query_at_.advance();
    shared_.query_rings[slab_].await_full(query_at_);
    if constexpr (kHasFp8) find_dot_scales();
  }

  FOVEAL_DEVICE bool reads_mask_bits() const {
    const bool has_mask =
        C::kScores == Scores::plain || (C::kScores == Scores::general && has_mask_bits(p_));
    return has_mask && block_.is_partial();
  }
  FOVEAL_DEVICE void fetch_mask() {
    if (!reads_mask_bits()) return;
    // Only a block mask asks for the rows, so they are not worth their registers.
    mask_.fetch(p_, schedule_.block_lists, tile_->sequence, block_.first_key(), [&](int row) {
      return row_of(schedule_.tiling, *tile_, first_row_ + row_in_warp(row));
    });
  }

  /// The call's scale, unless `finish_scores` applies it.
  FOVEAL_DEVICE float plain_scale() const { return C::kScores == Scores::plain ? p_.scale : 1; }

  FOVEAL_DEVICE void find_dot_scales() {
    const float of_keys = plain_scale() * cache_scale(p_, p_.k, tile_->sequence, tile_->kv_head);
    float factors[2] = {of_keys, of_keys};
    FOVEAL_UNROLL
    for (int row = 0; C::kFp8 == Fp8::all && row < 2; ++row) {
      factors[row] *=
          row_scale(p_.q, query_slot(p_, tile_->sequence, rows_[row].query), rows_[row].head);
    }
    if constexpr (C::kFp8 == Fp8::cache && std::is_same_v<T, BFloat>) {
      recast_queries(shared_.queries[query_at_.stage][slab_], first_row_ % kSlabRows, factors);
    }
    dot_scales_ =
        DotScales(factors, C::kScores == Scores::plain, C::kFp8 == Fp8::all ? 1 : 0x1p30F);
  }

  FOVEAL_DEVICE void close_tile(const RowStats (&totals)[2]) {
    const Tile& tile = shared_.tiles[tile_at_.stage];
    const Share share{
        .first_row = first_row_, .has_wide_range = kRange == ProbRange::wide, .drops = C::kDrops};
    if constexpr (C::kDrops) output_.scale_rows({p_.dropout.factor, p_.dropout.factor});
    if constexpr (kHasFp8) {
      const float of_values = cache_scale(p_, p_.v, tile.sequence, tile.kv_head);
      // An empty row stays 0, whatever the scale of a sequence with no keys holds.
      output_.for_each(
          [&](int row, int, float& x) { x = __fmul_rn(x, totals[row].sum == 0 ? 0 : of_values); });
    }
    if constexpr (C::kStagesOutput) {
      auto& buffer = shared_.queries[output_at_.stage][slab_];
      end_tile(output_, totals, p_, schedule_, tile, share,
               [&](const Row(&)[2], const float(&factors)[2]) {
                 write_rows<T>(buffer, first_row_ % kSlabRows, output_, factors);
               });
      __syncwarp();
      shared_.query_rings[slab_].release(output_at_);
    } else {
      finish_rows<T>(output_, totals, p_, schedule_, tile, share);
    }
    shared_.release_tile(tile_at_);
  }

  FOVEAL_DEVICE void finish_scores() {
    if constexpr (kHasFp8) dot_scales_.apply_rest(scores_);
    if constexpr (C::kScores == Scores::general) {
      const DenseReads reads =
          kIsListed ? DenseReads(p_, schedule_.block_lists, block_.is_partial()) : DenseReads(p_);
      apply_score_options<T>(scores_, p_, tile_->sequence, rows_, block_.first_key(), reads);
    } else if constexpr (C::kScores == Scores::biased) {
      add_staged_bias();
    }
    if constexpr (kIsListed) {
      if (reads_mask_bits()) mask_.hide(scores_, block_.first_key());
    }
    const int first_key = block_.first_key();
    if (first_key < seen_by_all_.lo || first_key + C::kKeys > seen_by_all_.hi) [[unlikely]]
      cut_to_ranges(scores_, visible_, first_key);
  }

  FOVEAL_DEVICE void add_staged_bias() {
    if (kIsListed && !block_.is_partial()) {
      scores_.for_each([&](int, int, float& x) { x = __fmul_rn(x, p_.scale); });
    } else {
      scale_and_add<T>(scores_, p_.scale, shared_.bias[key_at_.stage][slab_],
                       first_row_ % kSlabRows);
    }
    shared_.key_ring.release(key_at_);
  }

  FOVEAL_DEVICE void multiply_keys() {
    start_scores<typename C::Factor>(scores_, shared_.queries[query_at_.stage][slab_],
                                     shared_.keys[key_at_.stage]);
  }

  template <int LaterProducts>
  FOVEAL_DEVICE void await_scores() {
    await_product<LaterProducts>(scores_);
    if constexpr (C::kScores != Scores::biased) shared_.key_ring.release(key_at_);
    if (!C::kStagesOutput && block_.is_last()) shared_.query_rings[slab_].release(output_at_);
  }

  FOVEAL_DEVICE void multiply_values() {
    start_output<C::kDv>(output_, probs_, shared_.values[value_at_.stage].rows);
  }

  FOVEAL_DEVICE void await_output() {
    await_product<0>(output_);
    shared_.value_ring.release(value_at_);
  }

  /// Ping-pong: named barriers hand the tensor cores from one warpgroup to the next.
  FOVEAL_DEVICE void await_pingpong_turn() const {
    if constexpr (C::kPingPongs) sync_named<2 * kWarpgroupThreads>(kFirstPingPongBarrier + slab_);
  }
  FOVEAL_DEVICE void pass_pingpong_turn() const {
    const int next = slab_ == C::kSlabs - 1 ? 0 : slab_ + 1;
    if constexpr (C::kPingPongs) arrive_named<2 * kWarpgroupThreads>(kFirstPingPongBarrier + next);
  }

  const TmaArguments& args_;
  const Problem& p_;
  const Schedule& schedule_;
  Storage<C>& shared_;
  const int slab_;
  const int first_row_;

  Cursor<kTileStages> tile_at_;  ///< The tile that `output_` belongs to.
  /// The buffer of the open tile, which starts one before the first, and the oldest one held.
  Cursor<C::kQueryStages> query_at_{C::kQueryStages - 1, 1};
  Cursor<C::kQueryStages> output_at_;
  Cursor<C::kKeyStages> key_at_;
  Cursor<C::kKeyStages> value_at_;

  // The tile that `scores_` belongs to.
  const Tile* tile_ = nullptr;
  typename C::BlockCursor block_;
  MaskBits<C::kKeys> mask_;
  Row rows_[2];
  KeyRange visible_[2];
  KeyRange seen_by_all_;
  DotScales dot_scales_;
  RowDropout dropout_;

  Fragment<C::kKeys> scores_;
  Operand<typename C::Factor, C::kKeys> probs_;
  Fragment<C::kDv> output_;
};

}  // namespace foveal::cuda::sm90
