// Into the cache formats. Host and device share this code, so both write the same bytes.
#pragma once

#include <cmath>

#include "core/problem.hpp"

namespace foveal {

inline constexpr float kLargestFp8 = 448;
inline constexpr float kLargestFp4 = 6;
inline constexpr float kLargestFloat = std::numeric_limits<float>::max();
inline constexpr float kSmallestNormal = std::numeric_limits<float>::min();

/// Rounded on its own: never fused with an addition. Host code needs -ffp-contract=off for that.
FOVEAL_SHARED float rounded_product(float a, float b) {
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

FOVEAL_SHARED float rounded_quotient(float a, float b) {
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
  return __fdiv_rn(a, b);
#else
  return a / b;
#endif
}

/// These order as magnitudes do, with NaN above infinity.
FOVEAL_SHARED uint32_t magnitude_bits(float x) { return same_bits<uint32_t>(x) & 0x7FFFFFFFU; }
FOVEAL_SHARED bool is_nan(float x) { return magnitude_bits(x) > 0x7F800000U; }

/// Rounds to nearest, with ties to even, and saturates at 448.
FOVEAL_SHARED uint8_t to_fp8(float x) {
  if (is_nan(x)) return 0x7F;
  const uint32_t magnitude = magnitude_bits(x);
  uint32_t bits = 0x7E;
  if (magnitude < 121U << 23) {
    // Adding 2^14 leaves the subnormal's bits, rounded, at the end of the mantissa.
    bits = same_bits<uint32_t>(same_bits<float>(magnitude) + 0x1p14F) - (141U << 23);
  } else if (magnitude < magnitude_bits(kLargestFp8)) {
    bits = round_off<20>(magnitude - (120U << 23));
  }
  return static_cast<uint8_t>((same_bits<uint32_t>(x) >> 24 & 0x80U) | bits);
}

/// The lowest byte is the e2m1 code of `|x|`, rounded to nearest with ties to even. It saturates,
/// and so does NaN. The next two bytes are zero.
FOVEAL_SHARED uint32_t fp4_magnitude(float x) {
  // The code is the least of three lines, one for each step size, and this sum rounds each.
  constexpr float kRounder = 0x1p23F;
  const float magnitude = fminf(fabsf(x), kLargestFp4);
  const auto line = [&](float slope, float offset) {
    return same_bits<uint32_t>(magnitude * slope + (kRounder + offset));
  };
  const auto least = [](uint32_t a, uint32_t b) { return a < b ? a : b; };
  return least(least(line(2, 0), line(1, 2)), line(0.5F, 4));
}

FOVEAL_SHARED uint32_t to_fp4(float x) {
  return is_nan(x) ? 7 : (fp4_magnitude(x) & 7) | (same_bits<uint32_t>(x) >> 28 & 8);
}

/// What an element adds to an fp8 scale. A NaN or infinity must not spoil the others that share it.
FOVEAL_SHARED float finite_magnitude(float x) {
  const auto magnitude = same_bits<float>(magnitude_bits(x));
  return magnitude <= kLargestFloat ? magnitude : 0;
}

/// The scale for elements whose `finite_magnitude` is at most `largest`.
FOVEAL_SHARED float fp8_scale(float largest) {
  const float scale = rounded_quotient(largest, kLargestFp8);
  return largest == 0 ? 1 : clamp(scale, kSmallestNormal, kLargestFloat);
}

/// The global scale under which nvfp4's scales just reach `largest`.
FOVEAL_SHARED float nvfp4_global_scale(float largest) {
  if (largest == 0) return 1;
  return clamp(rounded_quotient(kLargestFp8 * kLargestFp4, largest), kSmallestNormal, 0x1p100F);
}

/// An nvfp4 block's scale before it is rounded. A NaN or an infinity makes the whole block NaN.
FOVEAL_SHARED float nvfp4_scale(float largest, float global_scale) {
  if (!(largest <= kLargestFloat)) return std::numeric_limits<float>::quiet_NaN();
  return rounded_product(global_scale, rounded_product(largest, 1 / kLargestFp4));
}

/// Writes the `block`th 16 channels of an nvfp4 row, and their scale.
template <class Read>
FOVEAL_SHARED void encode_nvfp4(const Rows& to, Slot slot, int head, int block, const Read& read) {
  const int first = block * kNvfp4Channels;
  uint32_t largest = 0;
  for (int c = first; c < first + kNvfp4Channels; ++c) {
    largest = clamp(magnitude_bits(read(c)), largest, ~0U);
  }
  const uint8_t scale = to_fp8(nvfp4_scale(same_bits<float>(largest), to.divisor()));
  store(to.scale_at(slot, head, block), scale);
  const float inverse = scale == 0 ? 0 : rounded_quotient(to.divisor(), from_fp8(scale));
  const auto code = [&](int c) { return to_fp4(rounded_product(read(c), inverse)); };
  for (int c = first; c < first + kNvfp4Channels; c += 2) {
    store(to.row(slot, head) + c / 2, static_cast<uint8_t>(code(c) | code(c + 1) << 4));
  }
}

/// Writes the `block`th 64 channels of an fp8_bf16 row, and their scale if they have one.
template <class Read>
FOVEAL_SHARED void encode_mixed(const Rows& to, Slot slot, int head, int block, const Read& read) {
  constexpr float kLeastScale = 1e-4F;
  const int first = block * kMixedChannels;
  std::byte* bytes = to.row(slot, head) + first;
  if (block == to.scales_per_row) {
    for (int c = 0; c < kMixedChannels; ++c)
      store(bytes + int64_t{2} * c, to_bf16(read(first + c)));
    return;
  }
  float largest = 0;
  for (int c = 0; c < kMixedChannels; ++c)
    largest = fmaxf(largest, finite_magnitude(read(first + c)));
  const float least = fmaxf(rounded_quotient(largest, kLargestFp8), kLeastScale);
  const auto scale = static_cast<uint8_t>((same_bits<uint32_t>(least) + 0x7FFFFFU) >> 23);
  store(to.scale_at(slot, head, block), scale);
  const float inverse = from_e8m0(static_cast<uint8_t>(254 - scale));
  for (int c = 0; c < kMixedChannels; ++c) {
    store(bytes + c, to_fp8(rounded_product(read(first + c), inverse)));
  }
}

/// Writes the 64 channels from `first` on of an fp8_ds_mla row. It reads all that share their
/// scale.
template <class Read>
FOVEAL_SHARED void encode_ds_mla(std::byte* row, int first, const Read& read) {
  const int end = first + kMixedChannels;
  if (first >= kLatentChannels) {
    for (int c = first; c < end; ++c) store(row + ds_mla_offset(c), to_bf16(read(c)));
    return;
  }
  const int start = first - first % kLatentScaleChannels;
  float largest = 0;
  for (int c = start; c < start + kLatentScaleChannels; ++c)
    largest = fmaxf(largest, finite_magnitude(read(c)));
  const float scale = fp8_scale(largest);
  if (first == start) store(row + ds_mla_offset(first), scale);
  for (int c = first; c < end; ++c) store(row + c, to_fp8(rounded_quotient(read(c), scale)));
}

/// Zeroes what rounds swizzled scales up to whole tiles. `workers` callers share the work.
FOVEAL_SHARED void clear_scale_padding(const Rows& to, int64_t worker, int64_t workers) {
  const int64_t rows = int64_t{to.outer_count} * to.token_count;
  const int columns = round_up(to.swizzled_columns, 4);
  for (int64_t n = worker; n < (-rows & 127) * (columns / 4); n += workers) {
    std::byte* four =
        to.swizzled_scale(rows + n / (columns / 4), static_cast<int>(n % (columns / 4)) * 4);
    for (int i = 0; i < 4; ++i) four[i] = {};
  }
  for (int column = to.swizzled_columns; column < columns; ++column) {
    for (int64_t row = worker; row < rows; row += workers) *to.swizzled_scale(row, column) = {};
  }
}

/// Writes one q8_0 or q4_0 block as ggml does. A NaN or an infinity makes the whole block NaN.
FOVEAL_SHARED void encode_block(const float (&x)[kBlockChannels], DType t, std::byte* block) {
  float extreme = 0;
  for (const float value : x) {
    if (magnitude_bits(value) > magnitude_bits(extreme)) extreme = value;
  }
  const float scale = t == DType::q8_0
                          ? rounded_quotient(same_bits<float>(magnitude_bits(extreme)), 127)
                          : rounded_quotient(extreme, -8);
  const bool is_finite = magnitude_bits(extreme) < 0x7F800000U;
  store<uint16_t>(block, is_finite ? to_f16(scale) : 0x7E00);
  // Without a finite reciprocal every code is that of 0.
  const bool is_invertible = is_finite && magnitude_bits(scale) >= magnitude_bits(kSmallestNormal);
  const float inverse = is_invertible ? rounded_quotient(1, scale) : 0;
  const auto steps = [&](int c) { return is_invertible ? rounded_product(x[c], inverse) : 0; };
  if (t == DType::q8_0) {
    for (int c = 0; c < kBlockChannels; ++c) {
      // Halves round away from zero.
      const int code = static_cast<int>(2 * steps(c)) - static_cast<int>(steps(c));
      store(block + 2 + c, static_cast<std::int8_t>(code));
    }
    return;
  }
  const auto code = [&](int c) { return clamp(static_cast<int>(steps(c) + 8.5F), 0, 15); };
  for (int c = 0; c < kBlockChannels / 2; ++c) {
    store(block + 2 + c, static_cast<uint8_t>(code(c) | code(c + kBlockChannels / 2) << 4));
  }
}

/// The channels that have to be encoded together, because they share a scale that depends on them.
FOVEAL_SHARED int channels_per_piece(const Rows& to, bool fits_scales) {
  if (is_packed(to.dtype)) return block_channels(to.dtype);
  return fits_scales ? to.channels_per_scale : 1;
}

/// Stores `read(c)` in any format, for the channels `first <= c < end`, which are whole pieces.
/// With `fits_scales` each piece has an fp8 scale of its own, and that is written too.
template <class Read>
FOVEAL_SHARED void encode_channels(const Rows& to, Slot slot, int head, int first, int end,
                                   bool fits_scales, const Read& read) {
  std::byte* row = to.row(slot, head);
  if (is_blocked(to.dtype)) {
    const int64_t block_bytes = to.dtype == DType::q8_0 ? kQ8BlockBytes : kQ4BlockBytes;
    for (int c = first; c < end; c += kBlockChannels) {
      float x[kBlockChannels];
      for (int i = 0; i < kBlockChannels; ++i) x[i] = read(c + i);
      encode_block(x, to.dtype, row + c / kBlockChannels * block_bytes);
    }
  } else if (to.dtype == DType::nvfp4) {
    for (int c = first; c < end; c += kNvfp4Channels)
      encode_nvfp4(to, slot, head, c / kNvfp4Channels, read);
  } else if (to.dtype == DType::fp8_bf16) {
    for (int c = first; c < end; c += kMixedChannels)
      encode_mixed(to, slot, head, c / kMixedChannels, read);
  } else if (to.dtype == DType::fp8_ds_mla) {
    for (int c = first; c < end; c += kMixedChannels) encode_ds_mla(row, c, read);
  } else if (to.dtype != DType::fp8) {
    for (int c = first; c < end; ++c) store_number(row + c * to.channel_stride, to.dtype, read(c));
  } else if (!to.scales) {
    for (int c = first; c < end; ++c) store(row + c * to.channel_stride, to_fp8(read(c)));
  } else {
    for (int c = first, block = first / to.channels_per_scale; c < end; ++block) {
      const int stop = clamp((block + 1) * to.channels_per_scale, c, end);
      std::byte* scale_at = to.scales.at(slot.outer, slot.token, head, block);
      if (fits_scales) {
        float largest = 0;
        for (int i = c; i < stop; ++i)
          largest = clamp(finite_magnitude(read(i)), largest, kInfinity);
        store(scale_at, fp8_scale(largest));
      }
      // Zeros stay zeros under a scale of 0, which calibrating on them gives.
      const float scale = load<float>(scale_at) == 0 ? 1 : load<float>(scale_at);
      for (; c < stop; ++c) {
        store(row + c * to.channel_stride, to_fp8(rounded_quotient(read(c), scale)));
      }
    }
  }
}

}  // namespace foveal
