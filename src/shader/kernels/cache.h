// Quantizing, dequantizing and appending. A threadgroup passes one row through its memory as f32.
#pragma once

#include "shader/kernels/encode.h"
#include "shader/kernels/faults.h"

namespace kernels {

FOVEAL_INLINE StagedRow read_row(const constant Transfer& rows, Slot slot, int head, Thread t) {
  const StagedRow x = {t.memory};
  for (int c = t.index; c < rows.channels; c += t.count)
    x.set(c, value_of(rows.from, slot, head, c));
  threadgroup_barrier(mem_flags::mem_threadgroup);
  return x;
}

FOVEAL_INLINE void write_row(const constant Transfer& rows, Slot slot, int head, StagedRow x,
                             Thread t) {
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int piece = t.index; piece * piece_channels(rows) < rows.channels; piece += t.count) {
    encode_piece(rows, slot, head, piece, x);
  }
}

FOVEAL_INLINE void turn(StagedRow x, int first, int second, float cos, float sin) {
  const float along[2] = {x[first] * cos, x[second] * cos};
  const float across[2] = {x[second] * sin, x[first] * sin};
  x.set(first, along[0] - across[0]);
  x.set(second, along[1] + across[1]);
}

/// Zeroes what rounds swizzled scales up to whole tiles: a token's spare columns, and after the
/// last token the spare tokens.
FOVEAL_INLINE void clear_scale_padding(const constant Rows& to, Slot slot, Thread t) {
  const int64_t token = int64_t(slot.outer) * to.token_count + slot.token;
  const int columns = ceil_div(to.swizzled_columns, 4) * 4;
  if (to.swizzled_columns + t.index < columns) {
    store(swizzled_scale(to, token, to.swizzled_columns + t.index), uchar(0));
  }
  if (slot.outer + 1 < to.outer_count || slot.token + 1 < to.token_count) return;
  for (int64_t spare = token + 1; (spare & 127) != 0; ++spare) {
    for (int c = t.index; c < columns; c += t.count) store(swizzled_scale(to, spare, c), uchar(0));
  }
}

FOVEAL_INLINE void convert(const constant Convert& p, Thread t) {
  const RowIndex row = row_index(p.rows.from, p.heads, t.group);
  if (row.head == 0) clear_scale_padding(p.rows.to, row.slot, t);
  const StagedRow x = read_row(p.rows, row.slot, row.head, t);
  for (int pair = t.index; pair < p.rotation.pairs; pair += t.count) {
    const int even = p.rows.channels - 2 * (p.rotation.pairs - pair);
    // Zeros stay, since padding rows may have any angles.
    if (x[even] == 0 && x[even + 1] == 0) continue;
    turn(x, even, even + 1, number(p.rotation.cos, row.slot.outer, row.slot.token, pair),
         -number(p.rotation.sin, row.slot.outer, row.slot.token, pair));
  }
  write_row(p.rows, row.slot, row.head, x, t);
}

// Scales that several rows share take three kernels before `convert`.

/// Null for the threads past the last scale.
FOVEAL_INLINE Address shared_scale(const constant Convert& p, Thread t) {
  int64_t index = int64_t(t.group) * t.count + t.index;
  Address scale = p.measured.scales.data;
  for (int axis = 3; axis >= 0; --axis) {
    scale += index % p.scale_counts[axis] * p.measured.scales.strides[axis];
    index /= p.scale_counts[axis];
  }
  return index == 0 ? scale : nullptr;
}

FOVEAL_INLINE void clear_scales(const constant Convert& p, Thread t) {
  Address scale = shared_scale(p, t);
  if (scale != nullptr) store(scale, 0.0F);
}

FOVEAL_INLINE void measure_scales(const constant Convert& p, Thread t) {
  const RowIndex row = row_index(p.rows.from, p.heads, t.group);
  const StagedRow x = read_row(p.rows, row.slot, row.head, t);
  const int count = p.measured.channels_per_scale;
  for (int block = t.index; block * count < p.rows.channels; block += t.count) {
    Address scale = at(p.measured.scales, row.slot, row.head, block);
    FOVEAL_ACCESS(scale, 4, true);
    atomic_fetch_max_explicit(reinterpret_cast<device atomic_uint*>(scale),
                              as_type<uint>(largest_finite(x.from(block * count), count)),
                              memory_order_relaxed);
  }
}

FOVEAL_INLINE void fit_scales(const constant Convert& p, Thread t) {
  Address scale = shared_scale(p, t);
  if (scale == nullptr) return;
  const float largest = load<float>(scale);
  const bool is_global = p.rows.to.values.format == Format::nvfp4;
  store(scale, is_global ? nvfp4_global_scale(largest) : fp8_scale(largest));
}

/// Each token has a row for each head of its key, and then of its value. The threadgroups also take
/// the sequences in turn and look for their faults, which saves a launch.
FOVEAL_INLINE void append(const constant Append& p, Thread t) {
  const int groups = p.operands[0].from.outer_count * p.operands[0].from.token_count * 2 * p.heads;
  for (int searched = t.group; searched < p.batch; searched += groups) {
    report(p.fault_word, find_fault(p, searched, t), searched);
  }

  const RowIndex source = row_index(p.operands[0].from, 2 * p.heads, t.group);
  const bool is_key = source.head < p.heads;
  const int head = source.head % p.heads;
  const constant Transfer& rows = p.operands[is_key ? 0 : 1];
  if (rows.channels == 0) return;

  int sequence = source.slot.outer;
  int64_t wanted = source.slot.token;
  if (p.q_offsets.data != nullptr) {
    if (source.slot.token >= integer(p.q_offsets, p.batch)) return;
    for (int step = 1 << 29; step > 0; step /= 2) {
      const int next = sequence + step;
      if (next < p.batch && integer(p.q_offsets, next) <= source.slot.token) sequence = next;
    }
    wanted -= integer(p.q_offsets, sequence);
  }
  wanted += integer(p.kv_lengths, sequence);
  if (wanted < 0 || wanted >= p.capacity) return;
  const int position = int(wanted);
  Slot slot = {sequence, position};
  if (p.page_table.data != nullptr) {
    const int page = rows.to.token_count;
    slot = {integer(p.page_table, sequence, position / page), position % page};
    // Clamping a bad page would overwrite another sequence's keys.
    if (slot.outer < 0 || slot.outer >= rows.to.outer_count) return;
  }

  const StagedRow x = read_row(rows, source.slot, head, t);
  const constant Rotation& r = p.rotation;
  const int angle = min(position, r.positions - 1);
  for (int pair = t.index; is_key && pair < r.pairs; pair += t.count) {
    const int first = r.interleaved != 0 ? 2 * pair : pair;
    turn(x, first, first + (r.interleaved != 0 ? 1 : r.pairs), number(r.cos, angle, pair),
         number(r.sin, angle, pair));
  }
  write_row(rows, slot, head, x, t);
}

}  // namespace kernels
