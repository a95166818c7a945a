// The two products of attention in f16 or bf16. Quantized keys and values are converted on their
// way from shared memory to the tensor cores. Their codes are cheapest as f16, so it is the queries
// and probabilities, which are few, that change their type.
#pragma once

#include "cuda/sm80/loader.cuh"
#include "cuda/sm80/operands.cuh"

namespace foveal::cuda::sm80 {

/// Rewrites a fragment's queries for quantized keys: as f16, and each lane's channels as the two
/// left operands that go with a group's codes, since a dot product takes its channels in any order.
/// A row of bf16 is scaled by a power of two into f16's range. Returns what undoes that.
template <class T>
FOVEAL_DEVICE float2 recast_queries(Run run, int first_row, int channels) {
  const int groups = ceil_div(channels, kGroupChannels);
  std::byte* const rows[2] = {run.first + (first_row + row_in_warp(0)) * run.pitch,
                              run.first + (first_row + row_in_warp(1)) * run.pitch};
  const auto read = [&](int row, int group, float2(&numbers)[4]) {
    read_numbers(FloatReader<T>{}, rows[row], group, numbers);
    clear_padding(numbers, group, channels);
  };

  float factors[2] = {1, 1};
  if constexpr (std::is_same_v<T, BFloat>) {
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      float largest = 0x1p-100F;
#pragma unroll 1
      for (int group = 0; group < groups; ++group) {
        float2 numbers[4];
        read(row, group, numbers);
        for (const auto [x, y] : numbers) largest = fmaxf(largest, fmaxf(fabsf(x), fabsf(y)));
      }
      const float capped = fminf(quad_max(largest), 0x1p127F);
      factors[row] = __uint_as_float(__float_as_uint(capped) & 0x7F800000U) * 0x1p-14F;
    }
  }
#pragma unroll 1
  for (int group = 0; group < groups; ++group) {
    Codes operands[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float inverse = __uint_as_float(0x7F000000U - __float_as_uint(factors[row]));
      float2 numbers[4];
      read(row, group, numbers);
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) {
        operands[i / 2].pairs[i % 2 * 2 + row] =
            pack<Half>(numbers[i].x * inverse, numbers[i].y * inverse);
      }
    }
    FOVEAL_UNROLL
    for (int i = 0; i < 2; ++i)
      store(rows[i] + group * 64 + lane_in_quad() * 16, same_bits<uint4>(operands[i]));
  }
  return {factors[0], factors[1]};
}

template <class C>
struct NarrowProducts {
  using T = typename C::T;
  using Scores = Fragment<C::kKeys>;

  using Output = Fragment<C::kDv>;

  struct Probs : Operand<T, C::kKeys> {
    bool is_f16 = false;

    FOVEAL_DEVICE void expect(const Source& values) { is_f16 = C::format(values) == Format::fp8; }
    FOVEAL_DEVICE void assign(const Scores& from) {
      FOVEAL_UNROLL
      for (int i = 0; i < C::kKeys / 4; ++i) {
        const float* two = from.values + 2 * i;
        this->pairs[i] = is_f16 ? pack<Half>(two[0], two[1]) : pack<T>(two[0], two[1]);
      }
    }
  };

  FOVEAL_DEVICE static void multiply_keys(Scores (&scores)[C::kFragments], Matrix queries,
                                          Matrix keys, const Source& source) {
    if (C::format(source) == Format::operand) {
      for_each_group<C>(source, [&](int group) { add_scores(scores, queries, keys, group); });
    } else {
      with_reader(C::format(source), C::scales_offset(source), [&](auto reader) {
        for_each_group<C>(source,
                          [&](int group) { add_scores(scores, queries, keys, group, reader); });
      });
    }
  }

  FOVEAL_DEVICE static void multiply_values(Output (&output)[C::kFragments],
                                            const Probs (&probs)[C::kFragments],
                                            const std::byte* values, const Source& source) {
    if (C::format(source) == Format::operand) {
      add_output(output, probs, {values, operand_pitch(C::kDv, sizeof(T))});
    } else {
      with_reader(C::format(source), C::scales_offset(source), [&](auto reader) {
        add_output(output, probs, {values, quantized_pitch(C::kDv)}, reader);
      });
    }
  }

 private:
  FOVEAL_DEVICE static void add_scores(Scores (&scores)[C::kFragments], Matrix queries, Matrix keys,
                                       int group) {
    FOVEAL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int byte = group * 64 + half * 32;
      uint32_t q[C::kFragments][4];
      FOVEAL_UNROLL
      for (int f = 0; f < C::kFragments; ++f) {
        load_matrices(q[f], queries.down_first(f * kFragmentRows, byte));
      }
      FOVEAL_UNROLL
      for (int key = 0; key < C::kKeys; key += 16) {
        uint32_t k[4];
        load_matrices(k, keys.across_first(key, byte));
        FOVEAL_UNROLL
        for (int f = 0; f < C::kFragments; ++f) {
          multiply_add<T>(scores[f].values + key / 2, q[f], k[0], k[1]);
          multiply_add<T>(scores[f].values + key / 2 + 4, q[f], k[2], k[3]);
        }
      }
    }
  }

  /// The queries are recast. The scale multiplies the product, which leaves the keys unrounded.
  template <class Reader>
  FOVEAL_DEVICE static void add_scores(Scores (&scores)[C::kFragments], Matrix queries, Matrix keys,
                                       int group, const Reader& reader) {
    Codes q[2 * C::kFragments];
    FOVEAL_UNROLL
    for (int i = 0; i < 2 * C::kFragments; ++i) {
      q[i] = FloatReader<Half>{}.codes(queries.row(i * 8 + lane_index() / 4), group);
    }
    FOVEAL_UNROLL
    for (int key = 0; key < C::kKeys; key += 8) {
      const Codes k = reader.codes(keys.row(key + lane_index() / 4), group);
      FOVEAL_UNROLL
      for (int f = 0; f < C::kFragments; ++f) {
        float* total = scores[f].values + key / 2;
        float unscaled[4] = {};
        float* sum = Reader::kHasScales ? unscaled : total;
        multiply_add<Half>(sum, q[2 * f].pairs, k.pairs[0], k.pairs[1]);
        multiply_add<Half>(sum, q[2 * f + 1].pairs, k.pairs[2], k.pairs[3]);
        if constexpr (Reader::kHasScales) {
          FOVEAL_UNROLL
          for (int i = 0; i < 4; ++i) {
            const float scale = reader.scale(keys.row(key + first_column() + i % 2), group);
            total[i] = fmaf(unscaled[i], scale, total[i]);
          }
        }
      }
    }
  }

  FOVEAL_DEVICE static void add_output(Output (&output)[C::kFragments],
                                       const Probs (&probs)[C::kFragments], Matrix values) {
    FOVEAL_UNROLL
    for (int key = 0; key < C::kKeys; key += 16) {
      FOVEAL_UNROLL
      for (int channel = 0; channel < C::kDv; channel += 16) {
        uint32_t v[4];
        load_transposed(v, values.down_first(key, channel * sizeof(T)));
        FOVEAL_UNROLL
        for (int f = 0; f < C::kFragments; ++f) {
          const uint32_t* w = probs[f].pairs + key / 4;
          multiply_add<T>(output[f].values + channel / 2, w, v[0], v[1]);
          multiply_add<T>(output[f].values + channel / 2 + 4, w, v[2], v[3]);
        }
      }
    }
  }

  template <class Reader>
  FOVEAL_DEVICE static void add_output(Output (&output)[C::kFragments],
                                       const Probs (&probs)[C::kFragments], Matrix values,
                                       const Reader& reader) {
    using Type = std::conditional_t<Reader::kHasScales, T, Half>;
    FOVEAL_UNROLL
    for (int key = 0; key < C::kKeys; key += 16) {
      FOVEAL_UNROLL
      for (int group = 0; group < C::kDv / kGroupChannels; ++group) {
        const Codes early = read_rounded<T>(reader, values.row(key + row_in_warp(0)), group);
        const Codes late = read_rounded<T>(reader, values.row(key + row_in_warp(1)), group);
        FOVEAL_UNROLL
        for (int i = 0; i < 4; ++i) {
          const uint32_t v[2] = {transposed(early.pairs[i]), transposed(late.pairs[i])};
          FOVEAL_UNROLL
          for (int f = 0; f < C::kFragments; ++f) {
            multiply_add<Type>(output[f].values + group * 16 + i * 4, probs[f].pairs + key / 4,
                               v[0], v[1]);
          }
        }
      }
    }
  }
};

}  // namespace foveal::cuda::sm80
