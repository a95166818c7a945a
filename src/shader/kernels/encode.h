// Into the cache formats, with the roundings of core/encode.hpp, which Metal cannot compile. The
// conformance suite holds the two to the same bytes.
#pragma once

#include "shader/kernels/rows.h"

namespace kernels {

FOVEAL_CONSTANT float kLargestFp8 = 448;
FOVEAL_CONSTANT float kLargestFp4 = 6;
FOVEAL_CONSTANT float kLargestFloat = 3.40282347e38F;
FOVEAL_CONSTANT float kSmallestNormal = 1.17549435e-38F;
FOVEAL_CONSTANT uint kInfinityBits = 0x7F800000;

/// A row of f32 in threadgroup memory.
struct StagedRow {
  Shared first;

  FOVEAL_INLINE float operator[](int channel) const { return load<float>(first + channel * 4); }
  FOVEAL_INLINE void set(int channel, float x) const { store(first + channel * 4, x); }
  FOVEAL_INLINE StagedRow from(int channel) const { return {first + channel * 4}; }
};

/// These order as magnitudes do, with NaN above infinity.
FOVEAL_INLINE uint magnitude_bits(float x) { return as_type<uint>(x) & 0x7FFFFFFF; }

FOVEAL_INLINE float finite_magnitude(float x) {
  return as_type<float>(magnitude_bits(x) < kInfinityBits ? magnitude_bits(x) : 0U);
}

/// Leaves out NaN and infinity, which must not spoil the others that share a scale.
FOVEAL_INLINE float largest_finite(StagedRow x, int count) {
  uint largest = 0;
  for (int c = 0; c < count; ++c) {
    if (magnitude_bits(x[c]) < kInfinityBits) largest = max(largest, magnitude_bits(x[c]));
  }
  return as_type<float>(largest);
}

/// The first element of the largest magnitude, with its sign.
FOVEAL_INLINE float extreme_of(StagedRow x, int count) {
  float extreme = 0;
  for (int c = 0; c < count; ++c) {
    if (magnitude_bits(x[c]) > magnitude_bits(extreme)) extreme = x[c];
  }
  return extreme;
}

/// Rounds a magnitude to a small float's code, to nearest with ties to even. That has `mantissa`
/// bits, and its smallest normal number has the f32 exponent field `least`.
FOVEAL_INLINE uint round_to_code(float magnitude, uint mantissa, uint least) {
  const uint exponent = max(as_type<uint>(magnitude) >> 23, least);
  // The last bit of this addend is worth one step of the code.
  const uint addend = (exponent + 23 - mantissa) << 23;
  return as_type<uint>(magnitude + as_type<float>(addend)) - addend +
         ((exponent - least) << mantissa);
}

FOVEAL_INLINE uchar to_fp8(float x) {
  if (magnitude_bits(x) > kInfinityBits) return 0x7F;
  return uchar((as_type<uint>(x) >> 24 & 0x80) | round_to_code(min(fabs(x), 448.0F), 3, 121));
}

FOVEAL_INLINE uint to_fp4(float x) {
  if (magnitude_bits(x) > kInfinityBits) return 7;
  return (as_type<uint>(x) >> 28 & 8) | round_to_code(min(fabs(x), 6.0F), 1, 127);
}

FOVEAL_INLINE float fp8_scale(float largest) {
  return largest == 0 ? 1.0F : clamp<float>(largest / kLargestFp8, kSmallestNormal, kLargestFloat);
}

FOVEAL_INLINE float nvfp4_global_scale(float largest) {
  if (largest == 0) return 1;
  return clamp<float>(kLargestFp8 * kLargestFp4 / largest, kSmallestNormal,
                      as_type<float>((127U + 100) << 23));
}

/// A NaN or an infinity makes the whole block NaN, here and in the next two.
FOVEAL_INLINE void encode_q8(StagedRow x, Address block) {
  const float largest = fabs(extreme_of(x, kBlockChannels));
  const bool is_finite = magnitude_bits(largest) < kInfinityBits;
  const float scale = largest / 127;
  store<ushort>(block, is_finite ? Number<half>::to(scale) : 0x7E00);
  const bool is_invertible = is_finite && scale >= kSmallestNormal;
  for (int c = 0; c < kBlockChannels; ++c) {
    const float steps = is_invertible ? x[c] * (1 / scale) : 0.0F;
    // Halves round away from zero.
    store(block + 2 + c, uchar(int(2 * steps) - int(steps)));
  }
}

FOVEAL_INLINE void encode_q4(StagedRow x, Address block) {
  const float scale = extreme_of(x, kBlockChannels) / -8;
  const bool is_finite = magnitude_bits(scale) < kInfinityBits;
  store<ushort>(block, is_finite ? Number<half>::to(scale) : 0x7E00);
  const bool is_invertible = is_finite && fabs(scale) >= kSmallestNormal;
  for (int c = 0; c < kBlockChannels / 2; ++c) {
    const float low = is_invertible ? x[c] * (1 / scale) : 0.0F;
    const float high = is_invertible ? x[c + kBlockChannels / 2] * (1 / scale) : 0.0F;
    store(block + 2 + c,
          uchar(clamp(int(low + 8.5F), 0, 15) | clamp(int(high + 8.5F), 0, 15) << 4));
  }
}

FOVEAL_INLINE void encode_nvfp4(StagedRow x, float overall, Address codes, Address scale_byte) {
  const float largest = fabs(extreme_of(x, 16));
  const bool is_finite = magnitude_bits(largest) < kInfinityBits;
  const uchar scale = is_finite ? to_fp8(overall * (largest * (1 / kLargestFp4))) : uchar(0x7F);
  store(scale_byte, scale);
  const float inverse = scale == 0 ? 0.0F : overall / from_fp8(scale);
  for (int c = 0; c < 16; c += 2) {
    store(codes + c / 2, uchar(to_fp4(x[c] * inverse) | to_fp4(x[c + 1] * inverse) << 4));
  }
}

/// The fp8 channels of fp8_bf16, under a power of two.
FOVEAL_INLINE void encode_mixed(StagedRow x, Address codes, Address scale_byte) {
  const float least = max(largest_finite(x, kMixedChannels) / kLargestFp8, 1e-4F);
  const uint scale = (as_type<uint>(least) + 0x7FFFFF) >> 23;
  store(scale_byte, uchar(scale));
  for (int c = 0; c < kMixedChannels; ++c) store(codes + c, to_fp8(x[c] * from_e8m0(254 - scale)));
}

/// The channels that one thread encodes, because they share a scale that depends on them.
FOVEAL_INLINE int piece_channels(const constant Transfer& rows) {
  const Format format = rows.to.values.format;
  if (format == Format::q8_0 || format == Format::q4_0) return kBlockChannels;
  const bool has_scale_bytes = format == Format::nvfp4 || format == Format::fp8_bf16;
  return has_scale_bytes || rows.fits_scales != 0 ? rows.to.channels_per_scale : 1;
}

FOVEAL_INLINE void encode_piece(const constant Transfer& rows, Slot slot, int head, int piece,
                                StagedRow whole) {
  const constant Rows& to = rows.to;
  const Format format = to.values.format;
  Address row = at(to.values, slot, head);
  const int count = piece_channels(rows);
  const int first = piece * count;
  const StagedRow x = whole.from(first);
  if (format == Format::q8_0) {
    encode_q8(x, row + piece * kQ8BlockBytes);
  } else if (format == Format::q4_0) {
    encode_q4(x, row + piece * kQ4BlockBytes);
  } else if (format == Format::nvfp4) {
    encode_nvfp4(x, global_scale(to), row + first / 2, scale_at(to, slot, head, piece));
  } else if (format == Format::fp8_bf16 && piece < to.scales_per_row) {
    encode_mixed(x, row + first, scale_at(to, slot, head, piece));
  } else if (format == Format::fp8_bf16) {
    for (int c = 0; c < count; ++c) store(row + first + 2 * c, Number<bfloat>::to(x[c]));
  } else if (format == Format::fp8) {
    if (rows.fits_scales != 0) {
      store(scale_at(to, slot, head, piece), fp8_scale(largest_finite(x, count)));
    }
    // Zeros stay zeros under a scale of 0.
    const float given = fp8_factor(to, slot, head, first);
    const float scale = given == 0 ? 1.0F : given;
    for (int c = 0; c < count; ++c) {
      store(row + (first + c) * to.values.strides[3], to_fp8(x[c] / scale));
    }
  } else {
    store_number(row + first * to.values.strides[3], format, x[0]);
  }
}

}  // namespace kernels
