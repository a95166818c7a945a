// Quantizing, dequantizing and appending. A row passes through f32.
#pragma once

#include "core/cache_problem.hpp"
#include "cpu/kernels/formats.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

HWY_FLATTEN inline void write_row(const Transfer& rows, Slot slot, int head, const float* x) {
  const Rows to = rows.to;
  if (is_float(to.dtype)) {
    return write_numbers(x, 1, rows.channels, to.row(slot, head), to.dtype, to.channel_stride);
  }
  encode_channels(to, slot, head, 0, rows.channels, rows.fits_scales, [x](int c) { return x[c]; });
}

inline void transfer_token(const Transfer& rows, int heads, Slot from, Slot to) {
  RowOfFloats x;
  for (int head = 0; head < heads; ++head) {
    read_row(rows.from, from, head, rows.channels, x);
    write_row(rows, to, head, x);
  }
}

inline void convert_token(const ConvertProblem& p, Slot slot) {
  RowOfFloats x;
  for (int head = 0; head < p.heads; ++head) {
    read_row(p.rows.from, slot, head, p.rows.channels, x);
    for (int pair = 0; pair < p.rotation.pairs; ++pair) {
      unrotate_pair(p.rotation, slot, pair, x + p.rows.channels);
    }
    write_row(p.rows, slot, head, x);
  }
}

inline void measure_token(const ConvertProblem& p, Slot slot) {
  const int width = p.measured.channels_per_scale;
  RowOfFloats x;
  for (int head = 0; head < p.heads; ++head) {
    read_row(p.rows.from, slot, head, p.rows.channels, x);
    for (int block = 0; block < p.scale_counts[3]; ++block) {
      std::byte* scale = p.measured.scales.at(slot.outer, slot.token, head, block);
      auto largest = load<uint32_t>(scale);
      for (int c = block * width; c < (block + 1) * width; ++c) {
        largest = std::max(largest, same_bits<uint32_t>(finite_magnitude(x[c])));
      }
      store(scale, largest);
    }
  }
}

inline void append_token(const AppendProblem& p, Slot source) {
  const Destination to = destination_of(p, source);
  if (!to.exists) return;
  if (p.v.channels > 0) transfer_token(p.v, p.heads, source, to.slot);
  if (p.rotation.pairs == 0) return transfer_token(p.k, p.heads, source, to.slot);
  RowOfFloats key;
  RowOfFloats turned;
  for (int head = 0; head < p.heads; ++head) {
    read_row(p.k.from, source, head, p.k.channels, key);
    for (int c = 0; c < p.k.channels; ++c) {
      turned[c] = rotated(p.rotation, to.position, c, [&](int i) { return key[i]; });
    }
    write_row(p.k, to.slot, head, turned);
  }
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
