// A consumer whose two products both run on the fp8 tensor cores. Those sum in about 14 bits, and
// e4m3 has a short range. So each block is weighed against its own maximum and summed by itself,
// and the blocks are added up in f32: a long context is as accurate as a short one.
#pragma once

#include "cuda/sm90/consumer.cuh"

namespace foveal::cuda::sm90 {

class BlockSoftmax {
 public:
  /// A row's scores are its unit, which is positive, times the numbers that `weigh` gets.
  FOVEAL_DEVICE explicit BlockSoftmax(const float (&units)[2])
      : to_log2_{units[0] * kLog2E, units[1] * kLog2E} {}

  /// Turns a block's scores into weights whose largest is 256.
  template <int Keys, int Channels>
  FOVEAL_DEVICE void weigh(Fragment<Keys>& scores, Fp8Weights<Keys>& weights,
                           Fragment<Channels>& output) {
    const float lane_tops[2] = {lane_max(scores, 0), lane_max(scores, 1)};
    const float tops[2] = {quad_max(lane_tops[0]), quad_max(lane_tops[1])};
    float offsets[2] = {fmaf(-tops[0], to_log2_[0], kLift), fmaf(-tops[1], to_log2_[1], kLift)};
    // The vote is on the lanes' own maxima, so that it need not wait for the shuffles.
    if (__any_sync(kWholeWarp, is_unusual(lane_tops, 0) | is_unusual(lane_tops, 1))) {
      move_reference(tops, output);
      subtract_large(tops, scores, offsets);
    }
    scores.for_each(
        [&](int row, int, float& x) { x = fast_exp2(fmaf(x, to_log2_[row], offsets[row])); });
    weights.assign(scores);
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      factors_[row] = tops[row] == -kInfinity ? 0 : fast_exp2(rise(tops, row) - kLift);
      sum_[row] = fmaf(row_sum(scores, row), factors_[row], sum_[row]);
    }
  }

  /// Adds the product of the last weights.
  template <int Channels>
  FOVEAL_DEVICE void add(const Fragment<Channels>& block, Fragment<Channels>& output) const {
    output.for_each([&](int row, int n, float& x) { x = fmaf(block(row, n), factors_[row], x); });
  }

  FOVEAL_DEVICE Weight weight(int row) const {
    return {reference_[row] * (to_log2_[row] * kLn2), quad_sum(sum_[row])};
  }

 private:
  /// These two are in powers of two: a block's largest weight, and how far it may be above the
  /// reference that the sums are kept at.
  static constexpr float kLift = 8;
  static constexpr float kHeadroom = 16;

  FOVEAL_DEVICE float rise(const float (&tops)[2], int row) const {
    return __fmul_rn(tops[row] - reference_[row], to_log2_[row]);
  }
  FOVEAL_DEVICE bool outgrows(const float (&tops)[2], int row) const {
    return rise(tops, row) > kHeadroom;
  }
  FOVEAL_DEVICE bool is_large(const float (&tops)[2], int row) const {
    return fabsf(tops[row] * to_log2_[row]) > kLargeOffset;
  }
  FOVEAL_DEVICE bool is_unusual(const float (&tops)[2], int row) const {
    return outgrows(tops, row) | is_large(tops, row);
  }

  template <int Channels>
  FOVEAL_DEVICE void move_reference(const float (&tops)[2], Fragment<Channels>& output) {
    float corrections[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const bool moves = outgrows(tops, row);
      corrections[row] = moves ? fast_exp2(-rise(tops, row)) : 1;
      reference_[row] = moves ? tops[row] : reference_[row];
      sum_[row] = __fmul_rn(sum_[row], corrections[row]);
    }
    output.scale_rows(corrections);
  }

  /// For maxima that are too large to subtract in the exponent's multiplication, or that are
  /// missing since the whole block is hidden.
  template <int Keys>
  FOVEAL_DEVICE void subtract_large(const float (&tops)[2], Fragment<Keys>& scores,
                                    float (&offsets)[2]) const {
    float excess[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      excess[row] = is_large(tops, row) && tops[row] != -kInfinity ? tops[row] : 0;
      if (is_large(tops, row)) offsets[row] = kLift;
    }
    scores.for_each([&](int row, int, float& x) { x -= excess[row]; });
  }

  float to_log2_[2];
  float reference_[2] = {-kInfinity, -kInfinity};
  float sum_[2] = {};  ///< Of this lane's columns.
  /// What brings the last block to the reference.
  float factors_[2];
};

template <class C>
class Fp8Consumer : Consumer<C> {
 public:
  using Consumer<C>::Consumer;

  /// A block's product takes the registers of its scores, so a warpgroup does one thing at a time
  /// and the others fill the gaps.
  FOVEAL_DEVICE void run() {
    while (this->find_tile()) {
      this->open_tile(this->tile_at_);
      BlockSoftmax softmax(this->dot_scales_.units);
      this->output_.clear();
      for (; this->blocks_left_ > 0; this->first_key_ += C::kKeys) {
        this->shared_.value_ring.await_full(this->value_at_);
        this->first_step();
        this->finish_scores();
        Fp8Weights<C::kKeys> weights;
        softmax.weigh(this->scores_, weights, this->output_);
        softmax.add(product_with_values(weights), this->output_);
      }
      this->close_tile({softmax.weight(0), softmax.weight(1)});
    }
  }

 private:
  FOVEAL_DEVICE Fragment<C::kDv> product_with_values(const Fp8Weights<C::kKeys>& weights) {
    const auto& by_channel = this->shared_.values[this->value_at_.stage].rows;
    Fragment<C::kDv> product;
    start_fp8_product(product, weights.codes, by_channel);
    await_product<0>(product);
    this->shared_.value_ring.release(this->value_at_);
    return product;
  }
};

}  // namespace foveal::cuda::sm90
