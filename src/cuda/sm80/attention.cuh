// One warp's attention over a tile.
#pragma once

#include "cuda/epilogue/epilogue.cuh"
#include "cuda/schedule/key_blocks.cuh"
#include "cuda/sm80/narrow.cuh"
#include "cuda/sm80/pipeline.cuh"
#include "cuda/sm80/split.cuh"
#include "cuda/softmax/dropout.cuh"
#include "cuda/softmax/online_softmax.cuh"
#include "cuda/softmax/scores.cuh"

namespace foveal::cuda::sm80 {

/// `Element` is what the products take: q's type, or f32.
template <class Element, int Index, bool Drops>
struct Config {
  using T = Element;
  static constexpr bool kDrops = Drops;
  static constexpr int kDv = kShapes[Index].dv;
  static constexpr int kKeys = kShapes[Index].block_keys;
  static constexpr int kFragments = kShapes[Index].fragments;
  static constexpr int kWarpRows = kFragments * kFragmentRows;
  static constexpr int kRegisters = kShapes[Index].registers;
  static constexpr int kWarps = kShapes[Index].warps;
  static constexpr int kStages = kShapes[Index].stages;
  static constexpr Format kFormat = kShapes[Index].format;
  static constexpr int kUnit = fixed_unit(kShapes[Index]);
  static constexpr int kRowBytes = fixed_row_bytes(kShapes[Index]);
  static constexpr bool kTakesScoreOptions = kShapes[Index].takes_score_options();

  using Blocks = KeyBlocks<kKeys, kShapes[Index].can_skip_blocks()>;

  static constexpr bool kKeepsSplitQueries = kShapes[Index].keeps_split_queries;
  static constexpr bool kIsFixed = kShapes[Index].is_fixed();
  static constexpr bool kIsSplit = kShapes[Index].math == Math::split;

  /// Of keys or values.
  FOVEAL_DEVICE static Format format(const Source& source) {
    return kIsFixed ? kFormat : source.format;
  }
  FOVEAL_DEVICE static int scales_offset(const Source& source) {
    return kIsFixed ? kDv : source.scales_offset;
  }
};

template <class C>
class Attention {
 public:
  FOVEAL_DEVICE Attention(const Arguments& args, Pipeline<C>& pipeline)
      : args_(args), p_(args.problem), pipeline_(pipeline), tile_(pipeline.tile()) {}

  FOVEAL_DEVICE void run() {
    pipeline_.start();
    open_rows();
    if (has_dot_scales()) find_dot_scales();
    if constexpr (C::kKeepsSplitQueries) Products::split_queries(pipeline_.await_queries());
    int index = 0;
    for (typename C::Blocks block(args_.schedule, tile_); block; block.advance(), ++index) {
      // S = Q K^T
      typename Products::Scores scores[C::kFragments] = {};
      const Matrix keys = pipeline_.await_keys(index);
      Products::multiply_keys(scores, pipeline_.queries(), keys, args_.k);

      // P = exp(S - m)
      const std::byte* values = pipeline_.await_values(index);
      adjust(scores, block);
      typename Products::Probs probs[C::kFragments];
      FOVEAL_UNROLL
      for (int f = 0; f < C::kFragments; ++f) {
        probs[f].expect(args_.v);
        rows_[f].softmax.update(scores[f], probs[f], output_[f]);
        if constexpr (C::kDrops) {
          rows_[f].dropout.template apply<C::kKeys>(p_.dropout, probs[f], block.first_key());
        }
      }

      // O += P V
      Products::multiply_values(output_, probs, values, args_.v);
    }
    close_rows();
  }

 private:
  using Products = std::conditional_t<C::kIsSplit, SplitProducts<C>, NarrowProducts<C>>;

  /// A fragment's rows.
  struct RowState {
    OnlineSoftmax softmax{1, ProbRange::moderate};
    Row places[2];
    /// What the dot products with a quantized cache lack.
    float dot_scales[2] = {1, 1};
    RowDropout dropout;
  };

  FOVEAL_DEVICE bool has_general_scores() const {
    return C::kTakesScoreOptions && args_.general_scores;
  }
  /// fp8 values are multiplied as f16, whatever q's type.
  FOVEAL_DEVICE ProbRange prob_range() const {
    return !C::kIsSplit && C::format(args_.v) == Format::fp8 ? ProbRange::f16
                                                             : kProbRange<typename C::T>;
  }
  FOVEAL_DEVICE int first_row(int f) const { return pipeline_.first_row() + f * kFragmentRows; }

  FOVEAL_DEVICE Row place_of(int f, int row) const {
    return row_of(args_.schedule.tiling, tile_, first_row(f) + row_in_warp(row));
  }

  FOVEAL_DEVICE bool has_head_scale(const Rows& rows, const Source& source) const {
    return C::format(source) == Format::fp8 && rows.scales;
  }
  FOVEAL_DEVICE float head_scale(const Rows& rows) const {
    return load<float>(rows.scales.at(0, 0, tile_.kv_head, 0));
  }

  FOVEAL_DEVICE bool has_dot_scales() const { return C::format(args_.k) != Format::operand; }

  FOVEAL_DEVICE void find_dot_scales() {
    const float of_keys = has_head_scale(p_.k, args_.k) ? head_scale(p_.k) : 1;
    FOVEAL_UNROLL
    for (int f = 0; f < C::kFragments; ++f) {
      float2 of_queries{1, 1};
      if constexpr (!C::kIsSplit) {
        of_queries =
            recast_queries<typename C::T>(pipeline_.await_queries(), f * kFragmentRows, p_.d);
      }
      rows_[f].dot_scales[0] = of_keys * of_queries.x;
      rows_[f].dot_scales[1] = of_keys * of_queries.y;
    }
  }

  FOVEAL_DEVICE void open_rows() {
    KeyRange common{0, kMaxCount};
    FOVEAL_UNROLL
    for (int f = 0; f < C::kFragments; ++f) {
      RowState& state = rows_[f];
      state.softmax = OnlineSoftmax(has_general_scores() ? 1 : p_.scale, prob_range());
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row) {
        state.places[row] = place_of(f, row);
        const KeyRange keys = visible_keys(p_, tile_, state.places[row]);
        common = {max(common.lo, keys.lo), min(common.hi, keys.hi)};
      }
      if constexpr (C::kDrops) state.dropout = RowDropout(p_.dropout, tile_.sequence, state.places);
    }
    seen_by_all_ = {__reduce_max_sync(kWholeWarp, common.lo),
                    __reduce_min_sync(kWholeWarp, common.hi)};
  }

  /// From dot products to scores.
  FOVEAL_DEVICE void adjust(typename Products::Scores (&scores)[C::kFragments],
                            const typename C::Blocks& block) {
    const int first_key = block.first_key();
    if (has_dot_scales()) {
      FOVEAL_UNROLL
      for (int f = 0; f < C::kFragments; ++f) {
        scores[f].for_each(
            [&](int row, int, float& x) { x = __fmul_rn(x, rows_[f].dot_scales[row]); });
      }
    }
    if (has_general_scores()) {
      const BlockLists& lists = args_.schedule.block_lists;
      if (p_.qkv_bias.key_dots) add_key_dots(scores[0], p_, tile_.sequence, rows_[0].places);
      apply_score_options<typename C::T>(scores[0], p_, tile_.sequence, rows_[0].places, first_key,
                                         DenseReads(p_, lists, block.is_partial()));
      if (block.is_partial() && has_mask_bits(p_)) {
        MaskBits<C::kKeys> bits(lists, tile_.sequence, rows_[0].places);
        bits.fetch(p_, lists, tile_.sequence, first_key,
                   [&](int row) { return rows_[0].places[row]; });
        bits.hide(scores[0], first_key);
      }
    }
    if (first_key >= seen_by_all_.lo && first_key + C::kKeys <= seen_by_all_.hi) return;
    FOVEAL_UNROLL
    for (int f = 0; f < C::kFragments; ++f) {
      // Few blocks get here, so the ranges are not worth their registers.
      const KeyRange visible[2] = {visible_keys(p_, tile_, place_of(f, 0)),
                                   visible_keys(p_, tile_, place_of(f, 1))};
      hide_outside(scores[f], visible, first_key);
    }
  }

  FOVEAL_DEVICE void close_rows() {
    FOVEAL_UNROLL
    for (int f = 0; f < C::kFragments; ++f) {
      if (!C::kIsSplit && C::format(args_.v) != Format::operand) restore_channel_order(output_[f]);
      if (has_head_scale(p_.v, args_.v)) {
        const float scale = head_scale(p_.v);
        output_[f].for_each([&](int, int, float& x) { x = __fmul_rn(x, scale); });
      }
      if constexpr (C::kDrops) output_[f].scale_rows({p_.dropout.factor, p_.dropout.factor});
      const RowStats totals[2] = {rows_[f].softmax.stats(0), rows_[f].softmax.stats(1)};
      finish_rows<typename C::T>(
          output_[f], totals, p_, args_.schedule, tile_,
          {.first_row = first_row(f), .first_value = args_.v.first_channel, .drops = C::kDrops},
          C::kIsFixed || args_.aligned_output);
    }
  }

  const Arguments& args_;
  const Problem& p_;
  Pipeline<C>& pipeline_;
  const Tile& tile_;

  KeyRange seen_by_all_;
  RowState rows_[C::kFragments];
  typename Products::Output output_[C::kFragments] = {};
};

}  // namespace foveal::cuda::sm80
