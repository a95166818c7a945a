// A warp that turns 16 rows of each step's scores into probabilities, and looks after their output.
#pragma once

#include "cuda/schedule/key_blocks.cuh"
#include "cuda/sm100/output.cuh"
#include "cuda/softmax/online_softmax.cuh"
#include "cuda/softmax/scores.cuh"
#include "cuda/tma/gathered_rows.cuh"

namespace foveal::cuda::sm100 {

template <class C>
class Scorer {
 public:
  FOVEAL_DEVICE Scorer(const Arguments& args, Storage<C>& shared, uint32_t tensor_memory, int warp)
      : args_(args),
        p_(args.problem),
        shared_(shared),
        warp_(warp),
        lanes_(tensor_memory + tensor_address(Shape::first_lane(warp), 0)) {}

  FOVEAL_DEVICE void run() {
    shared_.for_each_tile([&](const Tile& tile, int blocks) {
      const bool has_second = C::kSlabs > 1 && uniform(tile.slabs) > 1;
      Slab first = open(tile, 0);
      Slab second = open(tile, 1);
      for (KeyBlocks<C::kKeys> block(args_.schedule, tile); block; block.advance()) {
        const bool is_first = block.left() == blocks;
        step(tile, first, block.first_key(), is_first);
        if (has_second) step(tile, second, block.first_key(), is_first);
      }
#pragma unroll 1
      for (int slab = 0; slab <= (has_second ? 1 : 0); ++slab) {
        close(tile, slab == 0 ? Slab(first) : Slab(second));
      }
    });
  }

 private:
  using T = typename C::T;
  /// The columns of one load, and the keys of one store.
  static constexpr int kPartKeys = 64;

  /// The warp's rows of a slab. In a decode step most warps have none, and only keep pace.
  struct Slab {
    int index;
    bool has_rows;
    KeyRange visible[2];
    OnlineSoftmax softmax;
  };

  FOVEAL_DEVICE int first_row(int slab) const {
    return slab * C::kRows + C::shape().first_row(warp_);
  }
  FOVEAL_DEVICE Row row_of(const Tile& tile, int slab, int row) const {
    return cuda::row_of(args_.schedule.tiling, tile, first_row(slab) + row_in_warp(row));
  }
  FOVEAL_DEVICE Output<C> output(const Slab& slab) const { return {args_, lanes_, slab.index}; }

  FOVEAL_DEVICE Slab open(const Tile& tile, int slab) const {
    const Row rows[2] = {row_of(tile, slab, 0), row_of(tile, slab, 1)};
    return {slab,
            slab < C::kSlabs && __any_sync(kWholeWarp, rows[0].exists),
            {visible_keys(p_, tile, rows[0]), visible_keys(p_, tile, rows[1])},
            OnlineSoftmax(args_.general_scores ? 1 : p_.scale, kProbRange<T>)};
  }

  FOVEAL_DEVICE void step(const Tile& tile, Slab& slab, int first_key, bool is_first_block) {
    const uint2 listed = take_list();
    await(shared_.scored[buffer_.stage], buffer_.parity);
    fence_after_sync();

    Corrections corrections;
    if (slab.has_rows) {
      Fragment<C::kKeys> scores;
      read_scores(scores);
      if (args_.general_scores) {
        const Row rows[2] = {row_of(tile, slab.index, 0), row_of(tile, slab.index, 1)};
        apply_score_options<T>(scores, p_, tile.sequence, rows, first_key, DenseReads(p_));
      }
      hide_outside(scores, slab.visible, first_key);
      if constexpr (C::kCanGather) hide_unlisted(scores, listed);
      Operand<T, C::kKeys> probs;
      slab.softmax.update(scores, probs, corrections);  // P = exp(S - m)

      write_probs(probs);
    }

    if (!is_first_block) {
      await_output(slab);
      const auto [upper, lower] = corrections.factors;
      if (__any_sync(kWholeWarp, upper != 1 || lower != 1)) output(slab).scale_rows({upper, lower});
    }
    await_stores();
    fence_before_sync();
    arrive(shared_.probs_ready[buffer_.stage]);
    buffer_.advance();
  }

  FOVEAL_DEVICE void close(const Tile& tile, const Slab& slab) {
    await_output(slab);
    if (!slab.has_rows) return;
    output(slab).finish(tile, first_row(slab.index),
                        {slab.softmax.stats(0), slab.softmax.stats(1)});
  }

  /// Which keys of the next block count.
  FOVEAL_DEVICE uint2 take_list() {
    if (!C::kCanGather || !args_.gathers) return {~0U, ~0U};
    await(shared_.list_ring.full[list_at_.stage], list_at_.parity);
    const uint2 listed = shared_.lists[list_at_.stage];
    arrive(shared_.list_ring.empty[list_at_.stage]);
    list_at_.advance();
    return listed;
  }

  FOVEAL_DEVICE void read_scores(Fragment<C::kKeys>& scores) const {
    FOVEAL_UNROLL
    for (int key = 0; key < C::kKeys; key += kPartKeys) {
      start_load(scores.template part<kPartKeys>(key / kPartKeys),
                 lanes_ + C::shape().scores(buffer_.stage) + tensor_address(0, key));
    }
    await_loads(scores);
  }

  /// Each set of lanes that holds channels needs the probabilities too.
  FOVEAL_DEVICE void write_probs(const Operand<T, C::kKeys>& probs) const {
    constexpr Shape kShape = C::shape();
    FOVEAL_UNROLL
    for (int channel = 0; channel < kShape.dv; channel += kShape.lane_channels()) {
      if (channel > 0 && channel >= p_.dv) break;
      FOVEAL_UNROLL
      for (int key = 0; key < C::kKeys; key += kPartKeys) {
        start_store(&probs.pairs[key / 4], lanes_ + kShape.probs(buffer_.stage, key, channel));
      }
    }
  }

  /// Waits until the output holds the product with the last P.
  FOVEAL_DEVICE void await_output(const Slab& slab) {
    await(shared_.summed[slab.index], summed_.next(slab.index));
    fence_after_sync();
  }

  const Arguments& args_;
  const Problem& p_;
  Storage<C>& shared_;
  const int warp_;
  const uint32_t lanes_;

  Cursor<kScoreBuffers> buffer_;
  Cursor<kListStages> list_at_;
  Parities summed_;
};

}  // namespace foveal::cuda::sm100
