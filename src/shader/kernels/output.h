// Results on their way out: from the attention kernel's registers, from its parts and from a merge.
#pragma once

#include "shader/kernels/softmax.h"

namespace kernels {

FOVEAL_INLINE Address weight_at(const constant Parts& parts, int split, int row) {
  return parts.weights + (split * parts.rows + row) * 8;
}

FOVEAL_INLINE Address value_at(const constant Parts& parts, int split, int row, int channel) {
  return parts.values + (split * parts.rows + row) * parts.row_bytes + channel * 4;
}

FOVEAL_INLINE Weight read_weight(Address from) {
  return {load<float>(from), load<float>(from + 4)};
}

FOVEAL_INLINE void write_weight(Address to, Weight weight) {
  store(to, weight.top);
  store(to + 4, weight.total);
}

FOVEAL_INLINE float sink_of(const constant Attention& a, Features f, int head, bool is_padding) {
  return has(f, Option::sinks) && !is_padding ? number(a.sinks, head) : -INFINITY;
}

/// Writes a lane's share of a row whose keys are split, or whose layout takes `finish`.
template <int Count>
FOVEAL_INLINE void write_part(const constant Attention& a, Features f, Tile tile, Row row,
                              int first_channel, Weight weight, thread Fragment<Count>& output) {
  const int index = (row.slot.outer * a.q.token_count + row.slot.token) * a.heads + row.head;
  if (first_channel == 0) write_weight(weight_at(a.parts, tile.split, index), weight);
  Address to = value_at(a.parts, tile.split, index, first_channel);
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
                                int first_channel, Weight weight, thread Fragment<Count>& output) {
  const Normalizer normalizer(weight, sink_of(a, f, row.head, tile.s.index == a.batch));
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

/// A threadgroup joins the parts of one row, and writes it in any layout.
FOVEAL_INLINE void finish(const constant Attention& a, Features f, Thread t) {
  const RowIndex row = row_index(a.q, a.heads, t.group);
  float top = -INFINITY;
  for (int split = 0; split < a.splits; ++split) {
    top = fmax(top, read_weight(weight_at(a.parts, split, t.group)).top);
  }
  const bool is_padding = has(f, Option::q_offsets) && row.slot.token >= first_query_of(a, a.batch);
  const float sink = sink_of(a, f, row.head, is_padding);
  for (int channel = t.index; channel < f.dv; channel += t.count) {
    float total = 0;
    float sum = 0;
    for (int split = 0; split < a.splits; ++split) {
      const Weight weight = read_weight(weight_at(a.parts, split, t.group));
      const float share = relative(weight.top, top);
      total = fma(weight.total, share, total);
      sum = fma(load<float>(value_at(a.parts, split, t.group, channel)), share, sum);
    }
    const Normalizer normalizer({top, total}, sink);
    float x = sum * normalizer.factor;
    if (has(f, Option::v_bias) && normalizer.keys_share != 0) {
      x = fma(number(a.v_bias, row.head / a.group, channel), normalizer.keys_share, x);
    }
    store_number(at(a.out.values, row.slot, row.head, channel), a.out.values.format, x);
    if (has(f, Option::lse) && channel == 0) store(at(a.lse, row.slot, row.head), normalizer.lse);
  }
}

/// A threadgroup joins one row of normalized results.
FOVEAL_INLINE void merge(const constant Merge& m, Thread t) {
  const RowIndex row = row_index(m.out, m.heads, t.group);
  Weight carried = {-INFINITY, 0};
  if (m.reads_carry != 0) carried = read_weight(weight_at(m.carry, 0, t.group));
  threadgroup_barrier(mem_flags::mem_device);

  float top = carried.top;
  for (int n = 0; n < m.count; ++n) top = fmax(top, load<float>(at(m.lses[n], row.slot, row.head)));
  for (int channel = t.index; channel < m.dv; channel += t.count) {
    float total = carried.total * relative(carried.top, top);
    float sum = 0;
    if (m.reads_carry != 0) {
      sum = load<float>(value_at(m.carry, 0, t.group, channel)) * relative(carried.top, top);
    }
    for (int n = 0; n < m.count; ++n) {
      const float lse = load<float>(at(m.lses[n], row.slot, row.head));
      // An empty part's output may hold anything.
      if (lse == -INFINITY) continue;
      const float share = relative(lse, top);
      total += share;
      sum = fma(number(m.outs[n], row.slot.outer, row.slot.token, row.head, channel), share, sum);
    }
    if (m.writes_carry != 0) {
      store(value_at(m.carry, 0, t.group, channel), sum);
      if (channel == 0) write_weight(weight_at(m.carry, 0, t.group), {top, total});
      continue;
    }
    const Normalizer normalizer({top, total}, -INFINITY);
    store_number(at(m.out.values, row.slot, row.head, channel), m.out.values.format,
                 sum * normalizer.factor);
    if (channel == 0) store(at(m.lse, row.slot, row.head), normalizer.lse);
  }
}

}  // namespace kernels
