// Fused attention for a device whose matrices leave each lane with a share of one row.
//
// A threadgroup takes a tile of rows through its keys, a block at a time. All threads stage the
// block. Each simdgroup that has rows multiplies `kSide` of them, and keeps their queries, scores
// and output in registers. Decoding is the same with few rows and split keys.
//
// The file that includes this one first defines the device's matrices: see metal/matrix.h.
#pragma once

#include "shader/kernels/output.h"
#include "shader/kernels/scores.h"

namespace kernels {

/// Queries of `Q` meet keys, weights and values of `T`, in heads of up to `Width` channels.
template <class Q, class T, int Width>
struct Shape {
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
  using Queries = Target<Q, kSlab, kSlab, pitch_of(kSlab, Number<Q>::kBytes), false>;
  using Keys = Target<T, kKeyChannels, Width / 2, pitch_of(kKeyChannels, kBytes), false>;
  using Values =
      Target<T, kValueChannels, Width / 2,
             pitch_of(kTransposesValues ? kKeys : kValueChannels, kBytes), kTransposesValues>;

  using Scores = Fragment<kKeys / kSide>;
  using Output = Fragment<kValueChannels / kSide>;

  Operand<Q> queries[kKeyChannels / kSide];
  Output output;

  /// In f32 a dequantized key is exact enough.
  static FOVEAL_INLINE bool keeps_codes(Features f) {
    return kBytes == 2 && has(f, Option::scaled_keys);
  }

  /// Takes the staged slab of the simdgroup's rows as the `slab`th of `queries`.
  FOVEAL_INLINE void take_queries(Thread t, int slab) {
    FOVEAL_UNROLL
    for (int c = 0; c < kKeyChannels; c += kSide) {
      if (c / kSlab != slab) continue;
      Shared from = t.memory + kQueriesAt + Queries::offset(t.simdgroup * kSide, c % kSlab);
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

  FOVEAL_INLINE void add_scores(thread Scores& scores, Features f, Thread t, int channels) const {
    if (keeps_codes(f)) {
      add_products<true>(scores, t, channels);
    } else {
      add_products<false>(scores, t, channels);
    }
  }

  /// Adds the staged values by their weights, of which `channels` are left in the head.
  FOVEAL_INLINE void add_values(thread Scores& scores, Thread t, int channels) {
    Operand<T> weights[kKeys / kSide];
    FOVEAL_UNROLL
    for (int m = 0; m < kKeys / kSide; ++m) weights[m] = as_weights<T>(scores.x[m], t.lane);
    FOVEAL_UNROLL
    for (int c = 0; c < kValueChannels; c += kSide) {
      if (!Values::uses(c, channels)) continue;
      if (c % kRun == 0) FOVEAL_IN_ORDER();
      // For f32's accuracy a block is summed on its own: one chain over all keys would drift.
      float block[kPerLane] = {};
      FOVEAL_UNROLL
      for (int key = 0; key < kKeys; key += kSide) {
        multiply_values<T>(kBytes == 4 ? block : output.x[c / kSide], weights[key / kSide],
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

/// The threads are a power of two, and at least 64.
template <class Q, class T, int Width>
FOVEAL_INLINE void attend(const constant Attention& a, Features f, Thread t) {
  using S = Shape<Q, T, Width>;
  const int tile_rows = t.count / kLanes * kSide;
  const Tile tile = tile_of(a, f, t.group, tile_rows);
  if (tile.rows == 0) return;
  const bool has_rows = t.simdgroup * kSide < tile.rows;
  const int first_channel = tile.slice * S::kValueChannels;
  Shared rows = t.memory + S::kRowsAt;
  Shared slab = t.memory + S::kQueriesAt;

  const Blocks<S::kKeys> blocks(a, f, tile, t.lane);
  blocks.locate(a, f, tile, t, blocks.first);
  if (t.index < tile_rows) {
    const Row row = row_of(a, f, tile, t.index);
    write_place(rows, t.index, a.q, t.index < tile.rows ? row.slot : nowhere(), row.head);
  }
  const Scorer scorer(a, f, tile, t);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  S registers = {};
  FOVEAL_ROLLED
  for (int c = 0; c < Width && blocks.first < blocks.end; c += kSlab) {
    stage_queries<typename S::Queries>(a, f, tile, rows, c, slab, t);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (has_rows) registers.take_queries(t, c / kSlab);
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  Softmax softmax;
  for (int index = blocks.first; index < blocks.end; ++index) {
    // Or each way of staging would keep its addresses in registers, used or not.
    FOVEAL_PIN(t.index);
    const Block block = blocks.block(f, t.memory, index);
    const bool takes_part = has_rows && simd_any(scorer.sees_any_of(block, S::kKeys));
    typename S::Scores scores = {};
    for (int c = 0; S::kStreams && c < f.d; c += kSlab) {
      stage_queries<typename S::Queries>(a, f, tile, rows, c, slab, t);
      S::stage_keys(a, f, tile, block, c, t);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      if (takes_part) {
        registers.take_queries(t, 0);
        registers.add_scores(scores, f, t, f.d - c);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
    if (!S::kStreams) S::stage_keys(a, f, tile, block, 0, t);
    S::stage_values(a, f, tile, block, t);
    blocks.locate(a, f, tile, t, index + 1);
    threadgroup_barrier(mem_flags::mem_threadgroup);  // The block is staged.
    if (takes_part) {
      if (!S::kStreams) registers.add_scores(scores, f, t, f.d);
      scorer.score(a, f, block, scores);
      softmax.weigh(scores, registers.output);
      registers.add_values(scores, t, f.dv - first_channel);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);  // The block is used up.
  }

  const Weight weight = softmax.weight();
  if (t.simdgroup * kSide + row_of_lane(t.lane) >= tile.rows) return;
  if (has(f, Option::parts)) {
    write_part(a, f, tile, scorer.row, first_channel + scorer.column, weight, registers.output);
  } else {
    write_result<Q>(a, f, tile, scorer.row, first_channel + scorer.column, weight,
                    registers.output);
  }
}

}  // namespace kernels
