// Quantizing, dequantizing and appending. A threadgroup passes one row through its memory as f32.
#pragma once

#include "shader/kernels/encode.h"
#include "shader/kernels/faults.h"
#include "shader/kernels/overlap_search.h"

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

/// What a format's range is multiplied by at a channel.
FOVEAL_INLINE float range_scale(const constant Rows& to, Slot slot, int head, int channel) {
  if (to.values.format != Format::fp8) return 1 / global_scale(to);
  return fabs(fp8_factor(to, slot, head, channel));
}

/// As `is_lost_to_scale` in core/value_range.hpp.
FOVEAL_INLINE bool is_lost_to_scale(const constant Transfer& rows, Slot to, int head, StagedRow x) {
  const Format format = rows.to.values.format;
  if (format == Format::nvfp4) return finite_magnitude(global_scale(rows.to)) == 0;
  if (format != Format::fp8 || rows.to.scales.data == nullptr || rows.fits_scales != 0)
    return false;
  const int width = rows.to.channels_per_scale;
  for (int first = 0; first < rows.channels; first += width) {
    const float scale = fp8_factor(rows.to, to, head, first);
    for (int c = first; c < first + width && finite_magnitude(scale) == 0; ++c) {
      if (magnitude_bits(scale) != 0 || magnitude_bits(x[c]) != 0) return true;
    }
  }
  return false;
}

/// The rule of core/value_range.hpp for a row that `write_row` has written. The threads share the
/// search for overflows. The first also looks for a strong number, which is seldom far.
FOVEAL_INLINE bool is_out_of_range(const constant Transfer& rows, int heads, Slot from, Slot to,
                                   int head, StagedRow x, Thread t) {
  if (rows.checks_range == 0) return false;
  for (int c = t.index; c < rows.channels; c += t.count) {
    if (!(finite_magnitude(x[c]) <= rows.most * range_scale(rows.to, to, head, c))) return true;
  }
  if (t.index != 0) return false;
  bool is_nonzero = false;
  for (int c = 0; c < rows.channels; ++c) {
    if (finite_magnitude(x[c]) >= rows.least * range_scale(rows.to, to, head, c)) return false;
    is_nonzero |= finite_magnitude(x[c]) > 0;
  }
  const Format format = rows.to.values.format;
  if (!is_nonzero || format == Format::fp8 || format == Format::nvfp4) return is_nonzero;
  for (int n = 0; n < heads * rows.channels; ++n) {
    const float other = value_of(rows.from, from, n / rows.channels, n % rows.channels);
    if (finite_magnitude(other) >= rows.least) return false;
  }
  return true;
}

FOVEAL_INLINE int number_of(const constant Rows& rows, Slot slot) {
  return slot.outer * rows.token_count + slot.token;
}

/// `outside` is the fault of a token outside the range.
FOVEAL_INLINE void report_value_faults(Address fault_word, const constant Transfer& rows, int heads,
                                       Slot from, Slot to, int head, StagedRow x, Thread t,
                                       Fault outside) {
  if (is_lost_to_scale(rows, to, head, x)) {
    report(fault_word, Fault::unusable_scale, number_of(rows.from, from));
  } else if (is_out_of_range(rows, heads, from, to, head, x, t)) {
    report(fault_word, outside, number_of(rows.from, from));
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
  report_value_faults(p.fault_word, p.rows, p.heads, row.slot, row.slot, row.head, x, t,
                      Fault::quantize_range);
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

/// `given` is `p.positions` or `p.q_positions`.
FOVEAL_INLINE void turn_row(const constant Append& p, const constant Array& given, Slot source,
                            TokenPlace place, StagedRow x, Thread t) {
  const constant Rotation& r = p.rotation;
  const int64_t position = given.data != nullptr ? token_integer(given, source) : place.position;
  const int angle = int(clamp<int64_t>(position, 0, r.positions - 1));
  for (int pair = t.index; pair < r.pairs; pair += t.count) {
    const int first = r.interleaved != 0 ? 2 * pair : pair;
    turn(x, first, first + (r.interleaved != 0 ? 1 : r.pairs), number(r.cos, angle, pair),
         number(r.sin, angle, pair));
  }
}

/// The threadgroups take the sequences and tokens in turn, which saves a launch.
FOVEAL_INLINE void check_and_count(const constant Append& p, Thread t) {
  for (int sequence = t.group; sequence < p.batch; sequence += p.groups) {
    report(p.fault_word, find_fault(p, sequence, t), sequence);
    if (p.new_lengths.data == nullptr || t.index != 0) continue;
    store(at(p.new_lengths, sequence), new_length(p, sequence));
  }
  for (int token = t.group; t.index == 0 && token < p.listed_tokens; token += p.groups) {
    report(p.fault_word, find_token_fault(p, token), token);
  }
}

/// Each token has a row for each head of its key, and then of its value. The queries follow.
FOVEAL_INLINE void append(const constant Append& p, Thread t) {
  if (t.group >= p.groups) return search_for_overlaps(p, t.group - p.groups, t);
  check_and_count(p, t);
  const bool is_query = t.group >= p.cache_groups;
  const constant Rows& queries = p.operands[2].from;
  if (is_query && (p.q_heads == 0 || queries.outer_count == 0 || queries.token_count == 0)) return;
  const RowIndex source = is_query ? row_index(queries, p.q_heads, t.group - p.cache_groups)
                                   : row_index(p.operands[0].from, 2 * p.heads, t.group);
  const bool is_value = !is_query && source.head >= p.heads;
  const int head = is_value ? source.head - p.heads : source.head;
  const constant Transfer& rows = p.operands[is_query ? 2 : int(is_value)];
  const TokenPlace place = place_of(p, source.slot);
  const Slot slot = is_query ? source.slot : destination_of(p, source.slot, place);
  if (rows.channels == 0 || slot.outer < 0) return;

  const StagedRow x = read_row(rows, source.slot, head, t);
  if (!is_value) turn_row(p, is_query ? p.q_positions : p.positions, source.slot, place, x, t);
  write_row(rows, slot, head, x, t);
  report_value_faults(p.fault_word, rows, p.heads, source.slot, slot, head, x, t,
                      is_value ? Fault::append_value_range : Fault::append_key_range);
}

}  // namespace kernels
