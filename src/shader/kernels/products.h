// The two matrix products of attention, between a simdgroup's registers and the staged block.
#pragma once

#include "shader/kernels/softmax.h"
#include "shader/kernels/stage.h"

namespace kernels {

/// A simdgroup's queries and output. Queries of `Q` meet keys, probabilities and values of `T`, in
/// heads of up to `Width` channels.
template <class Q, class T, int Width>
struct Products {
  FOVEAL_CONSTANT int kBytes = Number<T>::kBytes;
  FOVEAL_CONSTANT bool kStreams = Width == kAnyWidth;

  static constexpr Layout layout() {
    return layout_of(kSide, kTransposesValues, Number<Q>::kBytes, kBytes, Width,
                     kMostThreads / kLanes * kSide);
  }
  static_assert(layout().bytes <= kMostSharedBytes, "the largest tile fits threadgroup memory");
  FOVEAL_CONSTANT int kKeys = layout().keys;
  FOVEAL_CONSTANT int kKeyChannels = layout().key_channels;
  FOVEAL_CONSTANT int kValueChannels = layout().value_channels;
  FOVEAL_CONSTANT int kFactorsAt = layout().factors_at;
  FOVEAL_CONSTANT int kRowsAt = layout().rows_at;
  FOVEAL_CONSTANT int kQueriesAt = layout().queries_at;
  FOVEAL_CONSTANT int kKeysAt = layout().keys_at;
  FOVEAL_CONSTANT int kValuesAt = layout().values_at;

  // A narrower head would have a narrower shape, so the first half of the channels is always used.
  using Queries =
      Target<Q, kQueryChannels, kQueryChannels, pitch_of(kQueryChannels, Number<Q>::kBytes), false>;
  using Keys = Target<T, kKeyChannels, Width / 2, pitch_of(kKeyChannels, kBytes), false>;
  using Values =
      Target<T, kValueChannels, Width / 2,
             pitch_of(kTransposesValues ? kKeys : kValueChannels, kBytes), kTransposesValues>;

  using Scores = Fragment<kKeys / kSide>;
  using Output = Fragment<kValueChannels / kSide>;

  Operand<Q> queries[kKeyChannels / kSide];
  Output output;

  /// Rounding a dequantized key to 16 bits would cost accuracy, so its codes are multiplied and
  /// the products scaled. In f32 there is no need.
  static FOVEAL_INLINE bool keeps_codes(Features f) {
    return kBytes == 2 && has(f, Option::scaled_keys);
  }

  /// Loads the staged queries into the registers of the channels from `first` on.
  FOVEAL_INLINE void take_queries(Thread t, int first) {
    FOVEAL_UNROLL
    for (int c = 0; c < kKeyChannels; c += kSide) {
      if (c / kQueryChannels != first / kQueryChannels) continue;
      Shared from =
          t.memory + kQueriesAt + Queries::offset(t.simdgroup * kSide, c % kQueryChannels);
      queries[c / kSide] = load_queries<Q>(from, Queries::kPitch, t.lane);
    }
  }

  /// Adds the dot products with one matrix of keys, over one run of channels.
  FOVEAL_INLINE void add_run(thread float* sums, Thread t, int key, int run) const {
    FOVEAL_UNROLL
    for (int c = run; c < run + kRun; c += kSide) {
      multiply_keys<T>(sums, queries[c / kSide], t.memory + kKeysAt + Keys::offset(key, c),
                       Keys::kPitch, t.lane);
    }
  }

  FOVEAL_INLINE void add_scaled_run(thread float* sums, Thread t, int key, int run) const {
    float of_codes[kPerLane] = {};
    add_run(of_codes, t, key, run);
    Packed<float, kPerLane> factors;
    factors.read(t.memory + kFactorsAt + (run / kRun * kKeys + key + column_of_lane(t.lane)) * 4);
    FOVEAL_UNROLL
    for (int i = 0; i < kPerLane; ++i) sums[i] = fma(of_codes[i], factors.get(i), sums[i]);
    FOVEAL_IN_ORDER();
  }

  /// Adds the dot products with the staged keys, of which `channels` are left in the head.
  template <bool AreScaled>
  FOVEAL_INLINE void add_products(thread Scores& scores, Thread t, int channels) const {
    FOVEAL_UNROLL
    for (int run = 0; run < kKeyChannels; run += kRun) {
      if (!Keys::uses(run, channels)) continue;
      FOVEAL_IN_ORDER();
      FOVEAL_UNROLL
      for (int key = 0; key < kKeys; key += kSide) {
        if (AreScaled) add_scaled_run(scores.x[key / kSide], t, key, run);
        if (!AreScaled) add_run(scores.x[key / kSide], t, key, run);
      }
    }
  }

  FOVEAL_INLINE void add_dots(thread Scores& scores, Features f, Thread t, int channels) const {
    if (keeps_codes(f)) {
      add_products<true>(scores, t, channels);
    } else {
      add_products<false>(scores, t, channels);
    }
  }

  /// O += P V, where `channels` of V are left in the head.
  FOVEAL_INLINE void add_values(thread Scores& probabilities, Thread t, int channels) {
    Operand<T> p[kKeys / kSide];
    FOVEAL_UNROLL
    for (int m = 0; m < kKeys / kSide; ++m) p[m] = as_operand<T>(probabilities.x[m], t.lane);
    FOVEAL_UNROLL
    for (int c = 0; c < kValueChannels; c += kSide) {
      if (!Values::uses(c, channels)) continue;
      if (c % kRun == 0) FOVEAL_IN_ORDER();
      // For f32's accuracy a block is summed on its own: one chain over all keys would drift.
      float block[kPerLane] = {};
      FOVEAL_UNROLL
      for (int key = 0; key < kKeys; key += kSide) {
        multiply_values<T>(kBytes == 4 ? block : output.x[c / kSide], p[key / kSide],
                           t.memory + kValuesAt + Values::offset(key, c), Values::kPitch, t.lane);
      }
      FOVEAL_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        if (kBytes == 4) output.x[c / kSide][i] += block[i];
      }
    }
  }

  static FOVEAL_INLINE void stage_keys(const constant Attention& a, Features f, Tile tile,
                                       Block block, int first_channel, Thread t) {
    stage_cache<Keys>({&a.segments[block.is_extra ? 1 : 0].k, f.k_reading, block.key_places, kKeys,
                       first_channel, f.d, tile.kv_head, keeps_codes(f), t.memory + kFactorsAt},
                      t.memory + kKeysAt, t);
  }

  static FOVEAL_INLINE void stage_values(const constant Attention& a, Features f, Tile tile,
                                         Block block, Thread t) {
    // The keys occupy the first threads, so the values start with the others.
    t.index ^= t.count / 2;
    stage_cache<Values>({&a.segments[block.is_extra ? 1 : 0].v, f.v_reading, block.value_places,
                         kKeys, tile.slice * kValueChannels, f.dv, tile.kv_head, false, t.memory},
                        t.memory + kValuesAt, t);
  }
};

}  // namespace kernels
