// The two products of attention at f32 accuracy. Each operand is split into a TF32 number and a
// small rest. Tensor cores round their sums toward zero, so they add only a group of channels or a
// block of keys, and those sums are added with proper rounding.
#pragma once

#include "cuda/sm80/loader.cuh"
#include "cuda/sm80/operands.cuh"

namespace foveal::cuda::sm80 {

template <class C>
struct SplitProducts {
  using Scores = Fragment<C::kKeys>;
  using Output = Fragment<C::kDv>;
  struct Probs : Scores {
    FOVEAL_DEVICE void expect(const Source& /*values*/) {}
    FOVEAL_DEVICE void assign(const Scores& from) { Scores::operator=(from); }
  };

  /// Leaves the high halves of a row in its place, and the low ones after them.
  FOVEAL_DEVICE static void split_queries(Run run) {
    constexpr int kPieces = C::kDv / 4;
#pragma unroll 4
    for (int piece = lane_index(); piece < C::kWarpRows * kPieces; piece += kWarpSize) {
      std::byte* at = run.first + piece / kPieces * run.pitch + piece % kPieces * 16;
      const auto [x, y, z, w] = load<uint4>(at);
      const Halves<4> q = rounded_halves({x, y, z, w});
      store(at, uint4{q.high[0], q.high[1], q.high[2], q.high[3]});
      store(at + kLowQueries, uint4{q.low[0], q.low[1], q.low[2], q.low[3]});
    }
  }

  FOVEAL_DEVICE static void multiply_keys(Scores (&scores)[C::kFragments], Matrix queries,
                                          Matrix keys, const Source& source) {
    for_each_group<C>(source, [&](int group) {
      Scores sums[C::kFragments] = {};
      FOVEAL_UNROLL
      for (int half = 0; half < 2; ++half) add_scores(sums, queries, keys, group * 128 + half * 64);
      FOVEAL_UNROLL
      for (int f = 0; f < C::kFragments; ++f) {
        scores[f].for_each([&](int row, int n, float& x) {
          x = C::kIsFixed && group == 0 ? sums[f](row, n) : x + sums[f](row, n);
        });
      }
    });
  }

  FOVEAL_DEVICE static void multiply_values(Output (&output)[C::kFragments],
                                            const Probs (&probs)[C::kFragments],
                                            const std::byte* values, const Source& /*source*/) {
    FOVEAL_UNROLL
    for (int group = 0; group < C::kDv / kGroupChannels; ++group) {
      GroupOutput sums[C::kFragments] = {};
      add_output(sums, probs, {values + group * 128, operand_pitch(C::kDv, sizeof(float))});
      FOVEAL_UNROLL
      for (int f = 0; f < C::kFragments; ++f) {
        sums[f].for_each([&](int row, int n, float sum) { output[f](row, group * 8 + n) += sum; });
      }
    }
  }

 private:
  using GroupOutput = Fragment<kGroupChannels>;
  static constexpr int kLowQueries = C::kDv * sizeof(float);

  FOVEAL_DEVICE static Halves<4> rounded_halves(const uint32_t (&words)[4]) {
    Halves<4> halves;
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) halves.set<true>(i, words[i]);
    return halves;
  }

  FOVEAL_DEVICE static Halves<4> load_queries(uint32_t address) {
    Halves<4> q;
    load_matrices(q.high, address);
    if constexpr (!C::kKeepsSplitQueries) return rounded_halves(q.high);
    load_matrices(q.low, address + kLowQueries);
    return q;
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
        const Halves<4> q = load_queries(queries.down_first(f * kFragmentRows, byte + step * 32));
        FOVEAL_UNROLL
        for (int n = 0; n < C::kKeys / 8; ++n) {
          add_split_product(sums[f].values + n * 4, q, k[n][step * 2], k[n][step * 2 + 1]);
        }
      }
    }
  }

  FOVEAL_DEVICE static uint32_t as_bf16(uint32_t first, uint32_t second) {
    return pack<BFloat>(__uint_as_float(first), __uint_as_float(second));
  }

  /// A lane multiplies the two keys whose probabilities it holds. The two small products share one
  /// instruction in bf16, which loses 6e-7 of the output. Scores cannot afford that, because the
  /// exponential multiplies their error by their size.
  FOVEAL_DEVICE static void add_output(GroupOutput (&sums)[C::kFragments],
                                       const Probs (&probs)[C::kFragments], Matrix values) {
    FOVEAL_UNROLL
    for (int key = 0; key < C::kKeys; key += 8) {
      const std::byte* channels = values.row(key + first_column()) + lane_index() / 4 * 4;
      uint32_t words[4][2];
      FOVEAL_UNROLL
      for (int i = 0; i < 8; ++i)
        words[i / 2][i % 2] = load<uint32_t>(channels + i / 2 * 32 + i % 2 * values.pitch);
      FOVEAL_UNROLL
      for (int f = 0; f < C::kFragments; ++f) {
        Halves<4> w;
        FOVEAL_UNROLL
        for (int i = 0; i < 4; ++i)
          w.set<true>(i, __float_as_uint(probs[f](i % 2, key / 4 + i / 2)));
        const uint32_t lows_then_highs[4] = {
            as_bf16(w.low[0], w.low[2]), as_bf16(w.low[1], w.low[3]), as_bf16(w.high[0], w.high[2]),
            as_bf16(w.high[1], w.high[3])};
        FOVEAL_UNROLL
        for (int n = 0; n < 4; ++n) {
          Halves<2> v;
          v.set<true>(0, words[n][0]);
          v.set<true>(1, words[n][1]);
          float* sum = sums[f].values + n * 4;
          multiply_add<BFloat>(sum, lows_then_highs, as_bf16(words[n][0], words[n][1]),
                               as_bf16(v.low[0], v.low[1]));
          multiply_add<float>(sum, w.high, v.high[0], v.high[1]);
        }
      }
    }
  }
};

}  // namespace foveal::cuda::sm80
