// A consumer warpgroup: the attention of one slab of each tile.
#pragma once

#include "cuda/epilogue.cuh"
#include "cuda/scores.cuh"
#include "cuda/sm90/arguments.hpp"
#include "cuda/sm90/storage.cuh"
#include "cuda/softmax.cuh"

namespace foveal::cuda::sm90 {

template <class C>
class Consumer {
 public:
  FOVEAL_DEVICE Consumer(const Arguments& args, Storage<C>& shared, int warp)
      : p_(args.problem),
        schedule_(args.schedule),
        shared_(shared),
        slab_(warp / kWarpgroupWarps),
        first_row_(warp * 16) {
    if (slab_ == C::kSlabs - 1) pass_turn();
  }

  /// Each step multiplies one block's keys and the block before's values. A warpgroup's softmax
  /// runs under the steps of the others.
  FOVEAL_DEVICE void run() {
    while (find_tile()) {
      open_tile(tile_at_);
      first_step();
      for (bool has_next = true; has_next;) {
        Softmax softmax(C::kGeneral ? 1 : p_.scale);
        output_.clear();
        while (true) {
          if constexpr (C::kGeneral) {
            if constexpr (C::kFlags & 1)
              prefetch_bias<C::kKeys>(p_, tile_->sequence, rows_, first_key_ + C::kKeys);
            apply_score_options<T>(scores_, p_, tile_->sequence, rows_, first_key_);
          }
          hide_outside(scores_, visible_, first_key_);
          softmax.weigh(scores_, weights_, output_);
          if (blocks_left_ == 0) break;
          first_key_ += C::kKeys;
          step();
        }

        // The next tile's first keys can share a step with this tile's last values.
        has_next = C::kOverlapsTiles && await_tile(tile_at_.next()) == Work::some;
        if (has_next) {
          open_tile(tile_at_.next());
          step();
        } else {
          last_step();
        }
        close_tile({softmax.weight(0), softmax.weight(1)});
      }
    }
  }

 private:
  using T = typename C::T;
  static constexpr int kFirstTurnBarrier = 1;

  enum class Work { ended, none, some };

  FOVEAL_DEVICE void step() {
    await_turn();
    multiply_keys();
    multiply_values();
    pass_turn();
    await_scores<1>();
    await_output();
  }

  FOVEAL_DEVICE void first_step() {
    await_turn();
    multiply_keys();
    pass_turn();
    await_scores<0>();
  }

  FOVEAL_DEVICE void last_step() {
    multiply_values();
    await_output();
  }

  FOVEAL_DEVICE Work await_tile(Cursor<kTileStages> at) {
    blocks_left_ = shared_.await_tile(at);
    if (blocks_left_ == 0) return Work::ended;
    return slab_ < uniform(shared_.tiles[at.stage].slabs) ? Work::some : Work::none;
  }

  /// Lets the tiles go by that have no rows for this warpgroup.
  FOVEAL_DEVICE bool find_tile() {
    Work work;
    while ((work = await_tile(tile_at_)) == Work::none) {
      shared_.query_rings[slab_].skip(query_at_);
      for (; blocks_left_ > 0; --blocks_left_) {
        await_turn();
        pass_turn();
        shared_.key_ring.skip(key_at_);
        shared_.value_ring.skip(value_at_);
      }
      shared_.release_tile(tile_at_);
    }
    return work == Work::some;
  }

  FOVEAL_DEVICE void open_tile(Cursor<kTileStages> at) {
    tile_ = &shared_.tiles[at.stage];
    first_key_ = uniform(tile_->first_key);
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      rows_[row] = row_of(schedule_.tiling, *tile_, first_row_ + row_in_warp(row));
      visible_[row] = visible_keys(p_, *tile_, rows_[row]);
    }
    shared_.query_rings[slab_].await_full(query_at_);
  }

  FOVEAL_DEVICE void close_tile(const Weight (&totals)[2]) {
    finish_rows<T>(output_, totals, p_, schedule_, shared_.tiles[tile_at_.stage], first_row_);
    shared_.release_tile(tile_at_);
  }

  FOVEAL_DEVICE void multiply_keys() {
    shared_.key_ring.await_full(key_at_);
    start_scores<T>(scores_, shared_.queries[query_at_.stage][slab_], shared_.keys[key_at_.stage]);
  }

  template <int LaterProducts>
  FOVEAL_DEVICE void await_scores() {
    await_product<LaterProducts>(scores_);
    shared_.key_ring.release(key_at_);
    if (--blocks_left_ == 0) shared_.query_rings[slab_].release(query_at_);
  }

  FOVEAL_DEVICE void multiply_values() {
    shared_.value_ring.await_full(value_at_);
    start_output(output_, weights_, shared_.values[value_at_.stage]);
  }

  FOVEAL_DEVICE void await_output() {
    await_product<0>(output_);
    shared_.value_ring.release(value_at_);
  }

  /// The warpgroups start their products in turn, so that they do not all want the same unit at
  /// once.
  FOVEAL_DEVICE void await_turn() const {
    if constexpr (C::kTakesTurns) sync_named<2 * kWarpgroupThreads>(kFirstTurnBarrier + slab_);
  }
  FOVEAL_DEVICE void pass_turn() const {
    const int next = slab_ == C::kSlabs - 1 ? 0 : slab_ + 1;
    if constexpr (C::kTakesTurns) arrive_named<2 * kWarpgroupThreads>(kFirstTurnBarrier + next);
  }

  const Problem& p_;
  const Schedule& schedule_;
  Storage<C>& shared_;
  const int slab_;
  const int first_row_;

  Cursor<kTileStages> tile_at_;  ///< The tile that `output_` belongs to.
  Cursor<C::kQueryStages> query_at_;
  Cursor<C::kKeyStages> key_at_;
  Cursor<C::kKeyStages> value_at_;

  // The tile that `scores_` belongs to.
  const Tile* tile_ = nullptr;
  int first_key_ = 0;
  int blocks_left_ = 0;
  Row rows_[2];
  KeyRange visible_[2];

  Fragment<C::kKeys> scores_;
  Operand<T, C::kKeys> weights_;
  Fragment<C::kDv> output_;
};

}  // namespace foveal::cuda::sm90
