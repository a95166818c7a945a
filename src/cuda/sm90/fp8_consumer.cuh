// A consumer whose two products both run on the fp8 tensor cores. Those sum in about 14 bits, and
// e4m3 has a short range. So each block has its own row max and is summed by itself, and the blocks
// are added up in f32: a long context is as accurate as a short one. A lazy row max would be up to
// 10% faster on flat scores, with two to five times the error on peaked ones.
//
// A block's P V takes the registers of its S, so a warpgroup does one thing at a time. Three of
// them fill each other's gaps, and do that better without ping-pong:
//
//     warpgroup 0   | QK |   softmax   | PV | add | QK |   softmax   |
//     warpgroup 1    add | QK |   softmax   | PV | add | QK |   softmax
//     warpgroup 2   | PV | add | QK |   softmax   | PV | add | QK |
#pragma once

#include <cfloat>

#include "cuda/sm90/consumer.cuh"

namespace foveal::cuda::sm90 {

/// A row's sums are kept at a level, which each block moves to its own maximum. With `IsBounded`,
/// scores are dot products of e4m3 times at most 1, or are in powers of two already. The level is
/// then an exponent, and subtracting it is part of a multiplication.
template <bool IsBounded>
class BlockSoftmax {
 public:
  /// A row's scores are its unit, which is positive, times the numbers that `update` gets.
  FOVEAL_DEVICE explicit BlockSoftmax(const float (&units)[2])
      : to_log2_{units[0] * kLog2E, units[1] * kLog2E} {}

  /// Turns a block's scores into probabilities whose largest is 256.
  template <int Keys>
  FOVEAL_DEVICE void update(Fragment<Keys>& scores, Fp8Probs<Keys>& probs) {
    // In this order the compiler runs one row's exponentials under the other's maximum.
    float next[2];
    next[1] = next_level(scores, 1);
    next[0] = next_level(scores, 0);
    const float to_log2[2] = {to_log2_[0], to_log2_[1]};
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      corrections_[row] = fast_exp2((levels_[row] - next[row]) * kOctavesPerLevel);
      levels_[row] = next[row];
    }
    scores.for_each([&](int row, int, float& x) {
      x = fast_exp2(IsBounded ? fmaf(x, to_log2[row], -levels_[row])
                              : fmaf(x - levels_[row], kLog2E, kLift));
    });
    probs.assign(scores);
  }

  /// Adds the product of the last probabilities. Its further columns are the probabilities' sums.
  template <int Channels>
  FOVEAL_DEVICE void add(const Fragment<Channels + 8>& block, Fragment<Channels>& output) {
    output.for_each(
        [&](int row, int n, float& x) { x = fmaf(x, corrections_[row], block(row, n)); });
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row)
      sums_[row] = fmaf(sums_[row], corrections_[row], block(row, output.kPerRow));
  }

  FOVEAL_DEVICE RowStats stats(int row) const {
    if (sums_[row] == 0) return {};
    return {IsBounded ? __fmul_rn(levels_[row], kLn2) : levels_[row] - kLift * kLn2, sums_[row]};
  }

 private:
  /// These two are in powers of two: a block's largest weight, and the largest sum.
  static constexpr float kLift = 8;
  static constexpr float kCeiling = 40;
  static constexpr float kOctavesPerLevel = IsBounded ? 1 : kLog2E;
  static_assert(kLn2 * kLog2E == 1, "scores in powers of two have to stay exact");

  template <int Keys>
  FOVEAL_DEVICE float next_level(const Fragment<Keys>& scores, int row) const {
    const float top = row_max(scores, row);
    // Rounded up, so that no weight overflows.
    const float wanted = IsBounded ? __fmaf_ru(top, to_log2_[row], -kLift) : top;
    // A hidden block changes no bit, which batch invariance needs.
    return top == -kInfinity ? levels_[row] : fmaxf(wanted, lowest_level(row));
  }

  /// Where the sum would reach the ceiling. Smaller probabilities no longer count.
  FOVEAL_DEVICE float lowest_level(int row) const {
    // The sum's exponent field, as the last bits of 2^23.
    const float field = __uint_as_float(0x4B000000 + (__float_as_uint(sums_[row]) >> 23));
    return __fmaf_ru(field - (0x1p23F + 127 + kCeiling), 1 / kOctavesPerLevel, levels_[row]);
  }

  /// In memory, since the product leaves no register for it.
  volatile float to_log2_[2];
  float levels_[2] = {-FLT_MAX, -FLT_MAX};
  float sums_[2] = {};
  /// What brings the earlier blocks to the last one's level.
  float corrections_[2];
};

template <class C>
class Fp8Consumer : Consumer<C> {
 public:
  using Consumer<C>::Consumer;

  FOVEAL_DEVICE void run() {
    auto& ring = this->shared_.value_ring;
    while (this->find_tile()) {
      this->open_tile(this->tile_at_);
      BlockSoftmax<kIsPlain> softmax(this->dot_scales_.units);
      const KeyRange bare = bare_blocks();
      auto& block = this->block_;
      this->output_.clear();
      do {
        ring.await_full(this->value_at_);
        multiply_keys();  // S = Q K^T
        if (!bare.contains(block.first_key())) this->finish_scores();
        Fp8Probs<C::kKeys> probs;
        softmax.update(this->scores_, probs);  // P = exp(S - m)

        softmax.add(product_with_values(probs), this->output_);  // O = O exp(m_before - m) + P V
        ring.release(this->value_at_);
        block.advance();
      } while (block);
      this->close_tile({softmax.stats(0), softmax.stats(1)});
    }
  }

 private:
  static constexpr bool kIsPlain = C::kScores == Scores::plain;

  /// The first keys of the blocks whose dot products go to the softmax as they are.
  FOVEAL_DEVICE KeyRange bare_blocks() const {
    if (!kIsPlain) return {};
    const KeyRange& seen = this->seen_by_all_;
    const bool has_rest = __any_sync(kWholeWarp, this->dot_scales_.has_rest());
    return {seen.lo, (has_rest ? 0 : seen.hi) - C::kKeys + 1};
  }

  FOVEAL_DEVICE void multiply_keys() {
    auto& slab = this->shared_.queries[this->query_at_.stage][this->slab_];
    start_scores<E4m3>(this->scores_, slab.template part<C::kQueryWidth>(0),
                       this->shared_.keys[this->value_at_.stage]);
    await_product<0>(this->scores_);
  }

  FOVEAL_DEVICE Fragment<C::kDv + 8> product_with_values(const Fp8Probs<C::kKeys>& probs) {
    Fragment<C::kDv + 8> product;
    start_fp8_product(product, probs.codes, this->shared_.values[this->value_at_.stage].rows);
    await_product<0>(product);
    return product;
  }
};

}  // namespace foveal::cuda::sm90
