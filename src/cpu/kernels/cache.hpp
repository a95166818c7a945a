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

/// What `rotated` gives, for a whole row and with the position's angles read once.
class Turn {
 public:
  Turn(const Rotation& r, int row) : pairs_(r.pairs), interleaved_(r.interleaved) {
    read_numbers(r.cos.at(row, 0), r.cos.dtype, r.cos.strides[1], pairs_, cos_);
    read_numbers(r.sin.at(row, 0), r.sin.dtype, r.sin.strides[1], pairs_, sin_);
    for (int i = 0; i < pairs_; ++i) minus_sin_[i] = -sin_[i];
  }

  void apply(float* x) const {
    if (interleaved_) {
      for (int i = 0; i < pairs_; ++i) turn_pair(i, x[2 * i], x[2 * i + 1]);
    } else {
      for (int i = 0; i < pairs_; ++i) turn_pair(i, x[i], x[i + pairs_]);
    }
  }

 private:
  HWY_INLINE void turn_pair(int pair, float& first, float& second) const {
    // GCC may fuse a product into an alternating sum even without contraction, so both are sums.
    const float a = first;
    const float b = second;
    first = a * cos_[pair] + b * minus_sin_[pair];
    second = b * cos_[pair] + a * sin_[pair];
  }

  int pairs_;
  bool interleaved_;
  float cos_[kMaxHeadSize / 2];
  float sin_[kMaxHeadSize / 2];
  float minus_sin_[kMaxHeadSize / 2];
};

inline void turn_token(const Transfer& rows, int heads, Slot from, Slot to,
                       const Rotation& rotation, int angles) {
  if (rotation.pairs == 0) return transfer_token(rows, heads, from, to);
  RowOfFloats x;
  const Turn turn(rotation, angles);
  for (int head = 0; head < heads; ++head) {
    read_row(rows.from, from, head, rows.channels, x);
    turn.apply(x);
    write_row(rows, to, head, x);
  }
}

/// Takes the token's key and value, and its query, where it has them.
inline void append_token(const AppendProblem& p, Slot source) {
  if (source.token < p.q.from.token_count) {
    turn_token(p.q, p.q_heads, source, source, p.rotation, rotary_row(p, p.q_positions, source));
  }
  if (source.token >= p.k.from.token_count) return;
  const Destination to = destination_of(p, source);
  if (!to.exists) return;
  if (p.v.channels > 0) transfer_token(p.v, p.heads, source, to.slot);
  turn_token(p.k, p.heads, source, to.slot, p.rotation, rotary_row(p, p.positions, source));
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
