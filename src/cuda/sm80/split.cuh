// The two products of attention at f32 accuracy. Each operand is split into two TF32 numbers, and
// three of their four products are summed. Tensor cores round their sums toward zero, so they add
// only a group of channels or a block of keys, and those sums are added with proper rounding.
#pragma once

#include "cuda/sm80/operands.cuh"

namespace foveal::cuda::sm80 {

/// `x` is `high + low`, less the low bits of `low` that the tensor cores ignore.
template <int Count>
struct Halves {
  uint32_t high[Count];
  uint32_t low[Count];

  /// Rounding one operand of each product keeps the product of the lows, left out, unbiased.
  template <bool Rounds>
  FOVEAL_DEVICE void set(int i, uint32_t bits) {
    high[i] = (bits + (Rounds ? 0x1000U : 0)) & 0xFFFFE000U;
    low[i] = __float_as_uint(__uint_as_float(bits) - __uint_as_float(high[i]));
  }
};

template <class C>
struct SplitProducts {
  using Scores = Fragment<C::kKeys>;
  using Output = Fragment<C::kDv>;
  struct Weights : Scores {
    FOVEAL_DEVICE void expect(const Source& /*values*/) {}
    FOVEAL_DEVICE void assign(const Scores& from) { Scores::operator=(from); }
  };

  FOVEAL_DEVICE static void multiply_keys(Scores (&scores)[C::kFragments], Matrix queries,
                                          Matrix keys, const Source& source) {
    for_each_group<C>(source, [&](int group) {
      Scores sums[C::kFragments] = {};
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) add_scores(sums, queries, keys, group * 128 + half * 64);
      FOVEAL_UNROLL
      for (int f = 0; f < C::kFragments; ++f) {
        scores[f].for_each([&](int row, int n, float& x) { x += sums[f](row, n); });
      }
    });
  }

  FOVEAL_DEVICE static void multiply_values(Output (&output)[C::kFragments],
                                            const Weights (&weights)[C::kFragments],
                                            const std::byte* values, const Source& /*source*/) {
    FOVEAL_UNROLL
    for (int group = 0; group < C::kDv / kGroupChannels; ++group) {
      GroupOutput sums[C::kFragments] = {};
      add_output(sums, weights, {values + group * 128, operand_pitch(C::kDv, sizeof(float))});
      FOVEAL_UNROLL
      for (int f = 0; f < C::kFragments; ++f) {
        sums[f].for_each([&](int row, int n, float sum) {
          output[f](row, group * 8 + n % 2 * 4 + n / 2) += sum;
        });
      }
    }
  }

  FOVEAL_DEVICE static bool deals_channels_by_lane(const Source& /*values*/) { return true; }

 private:
  using GroupOutput = Fragment<kGroupChannels>;

  FOVEAL_DEVICE static void add_product(float* sum, const Halves<4>& a, uint32_t b0, uint32_t b1) {
    Halves<2> b;
    b.set<false>(0, b0);
    b.set<false>(1, b1);
    multiply_add<float>(sum, a.low, b.high[0], b.high[1]);
    multiply_add<float>(sum, a.high, b.low[0], b.low[1]);
    multiply_add<float>(sum, a.high, b.high[0], b.high[1]);
  }

  /// Over the 16 channels from `byte` on.
  FOVEAL_DEVICE static void add_scores(Scores (&sums)[C::kFragments], Matrix queries, Matrix keys,
                                       int byte) {
    uint32_t k[C::kKeys / 8][4];
    FOVEAL_UNROLL
    for (int n = 0; n < C::kKeys / 8; ++n) {
      const std::byte* quarter = keys.row(n * 8 + lane_index() % 8) + lane_index() / 8 * 16;
      load_matrices(k[n], shared_address(quarter) + byte);
    }
    FOVEAL_UNROLL
    for (int step = 0; step < 2; ++step) {
      FOVEAL_UNROLL
      for (int f = 0; f < C::kFragments; ++f) {
        uint32_t words[4];
        load_matrices(words, queries.down_first(f * kFragmentRows, byte + step * 32));
        Halves<4> q;
        FOVEAL_UNROLL
        for (int i = 0; i < 4; ++i) q.set<true>(i, words[i]);
        FOVEAL_UNROLL
        for (int n = 0; n < C::kKeys / 8; ++n) {
          add_product(sums[f].values + n * 4, q, k[n][step * 2], k[n][step * 2 + 1]);
        }
      }
    }
  }

  /// A lane multiplies the two keys whose weights it holds. It loads four adjacent channels of
  /// each, so column `c` of product `n` is channel `4 * c + n`.
  FOVEAL_DEVICE static void add_output(GroupOutput (&sums)[C::kFragments],
                                       const Weights (&weights)[C::kFragments], Matrix values) {
    FOVEAL_UNROLL
    for (int key = 0; key < C::kKeys; key += 8) {
      const std::byte* channels = values.row(key + first_column()) + lane_index() / 4 * 16;
      const auto even = same_bits<Codes>(load<uint4>(channels));
      const auto odd = same_bits<Codes>(load<uint4>(channels + values.pitch));
      FOVEAL_UNROLL
      for (int f = 0; f < C::kFragments; ++f) {
        Halves<4> w;
        FOVEAL_UNROLL
        for (int i = 0; i < 4; ++i)
          w.set<true>(i, __float_as_uint(weights[f](i % 2, key / 4 + i / 2)));
        FOVEAL_UNROLL
        for (int n = 0; n < 4; ++n)
          add_product(sums[f].values + n * 4, w, even.pairs[n], odd.pairs[n]);
      }
    }
  }
};

}  // namespace foveal::cuda::sm80
