// FlashAttention for a device whose matrices leave each lane with a share of one row.
//
// A threadgroup takes a tile of rows through its keys, a block at a time. All threads stage the
// block. Each simdgroup that has rows multiplies `kSide` of them, and keeps their queries, scores
// and output in registers. Decoding is the same with few rows and split-KV.
//
// The file that includes this one first defines the device's matrices: see metal/matrix.h.
#pragma once

#include "shader/kernels/non_finite.h"
#include "shader/kernels/output.h"
#include "shader/kernels/products.h"
#include "shader/kernels/scores.h"

namespace kernels {

/// The threads are a power of two, and at least 64.
template <class Q, class T, int Width>
FOVEAL_INLINE void attend(const constant Attention& a, Features f, Thread t) {
  using P = Products<Q, T, Width>;
  using Softmax = OnlineSoftmax<is_same<T, half>::value>;
  const int tile_rows = t.count / kLanes * kSide;
  const Tile tile = tile_of(a, f, t.group, tile_rows);
  if (tile.rows == 0) return;
  const bool has_rows = t.simdgroup * kSide < tile.rows;
  const int first_channel = tile.slice * P::kValueChannels;
  Shared rows = t.memory + P::kRowsAt;
  Shared queries = t.memory + P::kQueriesAt;
  Shared values = t.memory + P::kValuesAt;

  const Blocks<P::kKeys> blocks(a, f, tile, t.lane);
  blocks.locate(a, f, tile, t, blocks.first);
  if (t.index < tile_rows) {
    const Row row = row_of(a, f, tile, t.index);
    write_place(rows, t.index, a.q, t.index < tile.rows ? row.slot : nowhere(), row.head);
  }
  Scorer scorer(a, f, tile, t);
  threadgroup_barrier(mem_flags::mem_threadgroup);

  P products = {};
  FOVEAL_ROLLED
  for (int c = 0; c < Width && blocks.first < blocks.end; c += kQueryChannels) {
    stage_queries<typename P::Queries>(a, f, tile, rows, c, queries, t);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (has_rows) products.take_queries(t, c);
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  Softmax softmax;
  bool is_careful = false;
  for (int index = blocks.first; index < blocks.end; ++index) {
    // Without these the compiler computes the addresses of every way of staging, and of every
    // table of scores, before the loop. They would take registers whether the call uses them or
    // not.
    FOVEAL_PIN(t.index);
    FOVEAL_PIN(t.lane);
    FOVEAL_PIN(scorer.row.query);
    FOVEAL_PIN(scorer.row.head);
    // Likewise the outcome of every test of these, until the scalar registers spill.
    FOVEAL_PIN_UNIFORM(f.options);
    FOVEAL_PIN_UNIFORM(f.d);
    FOVEAL_PIN_UNIFORM(f.dv);
    const Block block = blocks.block(f, t.memory, index);
    const uint shown = Width == kAnyWidth ? scorer.shown_by_blocks<P::kKeys>(a, f, block) : ~0U;
    const bool takes_part = has_rows && simd_any(shown != 0 && scorer.sees_any_of(block, P::kKeys));
    typename P::Scores scores = {};
    for (int c = 0; P::kStreams && c < f.d; c += kQueryChannels) {
      stage_queries<typename P::Queries>(a, f, tile, rows, c, queries, t);
      P::stage_keys(a, f, tile, block, c, t);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      if (takes_part) {
        products.take_queries(t, 0);
        products.add_dots(scores, f, t, f.d - c);  // Q K^T, over these channels
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
    if (!P::kStreams) P::stage_keys(a, f, tile, block, 0, t);
    P::stage_values(a, f, tile, block, t);
    blocks.locate(a, f, tile, t, index + 1);
    threadgroup_barrier(mem_flags::mem_threadgroup);  // The block is staged.
    if (takes_part) {
      if (!P::kStreams) products.add_dots(scores, f, t, f.d);  // Q K^T
      scorer.score(a, f, block, shown, scores);                // S = scale * Q K^T + bias, or -inf
    }
    if (is_careful) {
      if (takes_part) {
        add_non_finite<typename P::Values>(scores, products.output, values, scorer.column,
                                           f.dv - first_channel);
      }
      threadgroup_barrier(mem_flags::mem_threadgroup);
      clear_non_finite<typename P::Values>(values, P::kKeys, t);
      threadgroup_barrier(mem_flags::mem_threadgroup);
    }
    if (takes_part) {
      softmax.update(scores, products.output);               // P = exp(S - m), l += sum(P)
      products.add_values(scores, t, f.dv - first_channel);  // O += P V
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);  // The block is used up.

    // A hidden value may have spoiled the output. The tile then starts again, as non_finite.h says.
    if (index + 1 < blocks.end || is_careful || !any_non_finite(products.output, values, t))
      continue;
    is_careful = true;
    softmax = Softmax();
    products.output = {};
    index = blocks.first - 1;
    blocks.locate(a, f, tile, t, blocks.first);
    threadgroup_barrier(mem_flags::mem_threadgroup);
  }

  const RowStats stats = softmax.finish(products.output);
  // The row is found anew, so that its address takes no registers during the loop.
  FOVEAL_PIN(t.lane);
  const int own_row = t.simdgroup * kSide + row_of_lane(t.lane);
  if (own_row >= tile.rows) return;
  const Row row = row_of(a, f, tile, own_row);
  const int channel = first_channel + column_of_lane(t.lane);
  if (has(f, Option::partials)) {
    write_partial(a, f, tile, row, channel, stats, products.output);
  } else {
    write_result<Q>(a, f, tile, row, channel, stats, products.output);
  }
}

}  // namespace kernels
