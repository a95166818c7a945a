// Results on their way out: from the attention kernel's registers, from split-KV and from a merge.
#pragma once

#include "shader/kernels/softmax.h"

namespace kernels {

FOVEAL_INLINE Address stats_at(const constant Partials& partials, int split, int row) {
  return partials.stats + (split * partials.rows + row) * 8;
}

FOVEAL_INLINE Address output_at(const constant Partials& partials, int split, int row,
                                int channel) {
  return partials.outputs + (split * partials.rows + row) * partials.row_bytes + channel * 4;
}

FOVEAL_INLINE RowStats read_stats(Address from) {
  return {load<float>(from), load<float>(from + 4)};
}

FOVEAL_INLINE void write_stats(Address to, RowStats stats) {
  store(to, stats.max);
  store(to + 4, stats.sum);
}

FOVEAL_INLINE float sink_of(const constant Attention& a, Features f, int head, bool is_padding) {
  return has(f, Option::sinks) && !is_padding ? number(a.sinks, head) : -INFINITY;
}

/// Writes a lane's share of a row whose keys are split, or whose layout takes `finish`.
template <int Count>
FOVEAL_INLINE void write_partial(const constant Attention& a, Features f, Tile tile, Row row,
                                 int first_channel, RowStats stats,
                                 thread Fragment<Count>& output) {
  const int index = (row.slot.outer * a.q.token_count + row.slot.token) * a.heads + row.head;
  if (first_channel == 0) write_stats(stats_at(a.partials, tile.split, index), stats);
  Address to = output_at(a.partials, tile.split, index, first_channel);
  FOVEAL_UNROLL
  for (int m = 0; m < Count; ++m) {
    if (first_channel + m * kSide >= f.dv) continue;
    Packed<float, kPerLane> values;
    FOVEAL_UNROLL
    for (int i = 0; i < kPerLane; ++i) values.set(i, output.x[m][i]);
    values.write(to + m * kSide * 4);
  }
}

/// Writes a lane's share of a finished row. `out` and the values' bias are aligned rows of `T`.
template <class T, int Count>
FOVEAL_INLINE void write_result(const constant Attention& a, Features f, Tile tile, Row row,
                                int first_channel, RowStats stats, thread Fragment<Count>& output) {
  const Normalizer normalizer(stats, sink_of(a, f, row.head, tile.s.index == a.batch));
  if (has(f, Option::lse) && first_channel == 0) {
    store(at(a.lse, row.slot, row.head), normalizer.lse);
  }
  Address to = at(a.out.values, row.slot, row.head);
  FOVEAL_UNROLL
  for (int m = 0; m < Count; ++m) {
    const int channel = first_channel + m * kSide;
    if (channel >= f.dv) continue;
    Packed<T, kPerLane> added = {};
    if (has(f, Option::v_bias) && normalizer.keys_share != 0) {
      added.read(at(a.v_bias, tile.kv_head) + channel * Number<T>::kBytes);
    }
    Packed<T, kPerLane> values;
    FOVEAL_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      values.set(i, fma(added.get(i), normalizer.keys_share, output.x[m][i] * normalizer.factor));
    }
    values.write(to + channel * Number<T>::kBytes);
  }
}

/// A threadgroup joins the partial results of one row, and writes it in any layout. With
/// m = max(m_split), l and O are the sums of the splits' times exp(m_split - m).
FOVEAL_INLINE void finish(const constant Attention& a, Features f, Thread t) {
  const RowIndex row = row_index(a.q, a.heads, t.group);
  const int parts = a.splits + (a.pass_start > 0 ? 1 : 0);
  float max = -INFINITY;
  for (int split = 0; split < parts; ++split) {
    max = fmax(max, read_stats(stats_at(a.partials, split, t.group)).max);
  }
  const bool is_padding = has(f, Option::q_offsets) && row.slot.token >= first_query_of(a, a.batch);
  const float sink = sink_of(a, f, row.head, is_padding);
  float sum = 0;
  for (int channel = t.index; channel < f.dv; channel += t.count) {
    sum = 0;
    float output = 0;
    for (int split = 0; split < parts; ++split) {
      const RowStats stats = read_stats(stats_at(a.partials, split, t.group));
      const float rescale = relative_exp(stats.max, max);
      sum = fma(stats.sum, rescale, sum);
      output = fma(load<float>(output_at(a.partials, split, t.group, channel)), rescale, output);
    }
    if (a.writes_carry != 0) {
      store(output_at(a.partials, a.splits, t.group, channel), output);
      continue;
    }
    const Normalizer normalizer({max, sum}, sink);
    float x = output * normalizer.factor;
    if (has(f, Option::v_bias) && normalizer.keys_share != 0) {
      x = fma(number(a.v_bias, row.head / a.gqa_heads, channel), normalizer.keys_share, x);
    }
    store_number(at(a.out.values, row.slot, row.head, channel), a.out.values.format, x);
    if (has(f, Option::lse) && channel == 0) store(at(a.lse, row.slot, row.head), normalizer.lse);
  }
  if (a.writes_carry == 0) return;
  threadgroup_barrier(mem_flags::mem_device);  // The carried statistics have been read.
  if (t.index == 0) write_stats(stats_at(a.partials, a.splits, t.group), {max, sum});
}

/// An infinite log-sum-exp of either sign marks a result without keys, and is given as -inf.
FOVEAL_INLINE float lse_of(const constant Merge& m, int n, RowIndex row) {
  const float lse = load<float>(at(m.lses[n], row.slot, row.head));
  return lse == INFINITY ? -INFINITY : lse;
}

/// A threadgroup joins one row of normalized results, each of which has m = its lse and l = 1.
FOVEAL_INLINE void merge(const constant Merge& m, Thread t) {
  const RowIndex row = row_index(m.out, m.heads, t.group);
  RowStats carried = {-INFINITY, 0};
  if (m.reads_carry != 0) carried = read_stats(stats_at(m.carry, 0, t.group));
  threadgroup_barrier(mem_flags::mem_device);

  float max = carried.max;
  for (int n = 0; n < m.count; ++n) max = fmax(max, lse_of(m, n, row));
  for (int channel = t.index; channel < m.dv; channel += t.count) {
    float sum = carried.sum * relative_exp(carried.max, max);
    float output = 0;
    if (m.reads_carry != 0) {
      output =
          load<float>(output_at(m.carry, 0, t.group, channel)) * relative_exp(carried.max, max);
    }
    for (int n = 0; n < m.count; ++n) {
      const float lse = lse_of(m, n, row);
      // An empty result's output may hold anything.
      if (lse == -INFINITY) continue;
      const float rescale = relative_exp(lse, max);
      sum += rescale;
      output = fma(number(m.outs[n], row.slot.outer, row.slot.token, row.head, channel), rescale,
                   output);
    }
    if (m.writes_carry != 0) {
      store(output_at(m.carry, 0, t.group, channel), output);
      if (channel == 0) write_stats(stats_at(m.carry, 0, t.group), {max, sum});
      continue;
    }
    const Normalizer normalizer({max, sum}, -INFINITY);
    store_number(at(m.out.values, row.slot, row.head, channel), m.out.values.format,
                 output * normalizer.factor);
    if (channel == 0) store(at(m.lse, row.slot, row.head), normalizer.lse);
  }
}

}  // namespace kernels
