// The number formats, one element at a time. Hot loops have vector forms that agree with these.
#pragma once

#include "core/portable.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

inline constexpr int kBlockChannels = 32;
inline constexpr int kQ8BlockBytes = 34;
inline constexpr int kQ4BlockBytes = 18;
inline constexpr int kNvfp4Channels = 16;
/// In fp8_bf16, the channels under one scale and the channels in bf16.
inline constexpr int kMixedChannels = 64;
/// A row of fp8_ds_mla is the latent channels in e4m3, their scales, and the rotary ones in bf16.
inline constexpr int kLatentChannels = 512;
inline constexpr int kLatentScaleChannels = 128;
inline constexpr int kDsMlaRotaryOffset = kLatentChannels + 4 * sizeof(float);
inline constexpr int kDsMlaChannels = kLatentChannels + kMixedChannels;
inline constexpr int kDsMlaRowBytes = kDsMlaRotaryOffset + 2 * kMixedChannels;
/// The channels under one scale of an fp8 output.
inline constexpr int kFp8OutputChannels = 128;

FOVEAL_SHARED constexpr bool is_float(DType t) {
  return t == DType::f32 || t == DType::f16 || t == DType::bf16;
}
FOVEAL_SHARED constexpr bool is_blocked(DType t) { return t == DType::q8_0 || t == DType::q4_0; }
/// Whether each run of channels has a byte of scale in a second tensor.
FOVEAL_SHARED constexpr bool has_scale_bytes(DType t) {
  return t == DType::nvfp4 || t == DType::fp8_bf16;
}
/// Whether a row is a run of bytes, in which a channel has no address of its own.
FOVEAL_SHARED constexpr bool is_packed(DType t) {
  return is_blocked(t) || has_scale_bytes(t) || t == DType::fp8_ds_mla;
}
FOVEAL_SHARED constexpr bool is_quantized(DType t) { return t == DType::fp8 || is_packed(t); }
/// The channels that a packed row is a multiple of.
FOVEAL_SHARED constexpr int block_channels(DType t) {
  if (t == DType::nvfp4) return kNvfp4Channels;
  return t == DType::fp8_bf16 || t == DType::fp8_ds_mla ? kMixedChannels : kBlockChannels;
}

/// The bytes in one unit of a tensor's strides.
FOVEAL_SHARED constexpr int stride_bytes(DType t) {
  if (t == DType::f64 || t == DType::i64) return 8;
  if (t == DType::f32 || t == DType::i32) return 4;
  return t == DType::f16 || t == DType::bf16 ? 2 : 1;
}

/// The bytes of a row's widest number. A block starts with an f16 scale.
FOVEAL_SHARED constexpr int alignment_of(DType t) {
  if (t == DType::fp8_ds_mla) return sizeof(float);
  return is_blocked(t) || t == DType::fp8_bf16 ? 2 : stride_bytes(t);
}

FOVEAL_SHARED float from_bf16(uint16_t bits) { return same_bits<float>(uint32_t{bits} << 16); }

FOVEAL_SHARED float from_f16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
#else
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t magnitude = bits & 0x7FFFU;
  if (magnitude >= 0x7C00U) return same_bits<float>(sign | 0x7F800000U | magnitude << 13);
  if (magnitude >= 0x0400U) return same_bits<float>(sign | ((magnitude << 13) + (112U << 23)));
  return same_bits<float>(sign | same_bits<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
#endif
}

/// e4m3 is an f16 with a shorter exponent, no infinity and one NaN.
FOVEAL_SHARED float from_fp8(uint8_t bits) {
  const uint32_t magnitude = (bits & 0x7FU) == 0x7FU ? 0x7E00U : (bits & 0x7FU) << 7;
  return from_f16(static_cast<uint16_t>((bits & 0x80U) << 8 | magnitude)) * 256.0F;
}

/// The low four bits as e2m1: an f16 with a two-bit exponent.
FOVEAL_SHARED float from_fp4(uint32_t bits) {
  return from_f16(static_cast<uint16_t>((bits & 8U) << 12 | (bits & 7U) << 9)) * 0x1p14F;
}

FOVEAL_SHARED float from_e8m0(uint8_t bits) {
  // The smallest is a subnormal and the largest is NaN: both have the mantissa's top bit.
  return same_bits<float>(uint32_t{bits} << 23 | (bits == 0 || bits == 0xFF ? 1U << 22 : 0));
}

/// Drops the low `Bits` bits, rounding to nearest with ties to even.
template <int Bits>
FOVEAL_SHARED uint32_t round_off(uint32_t x) {
  return (x + (1U << (Bits - 1)) - 1 + (x >> Bits & 1)) >> Bits;
}

FOVEAL_SHARED uint16_t to_bf16(float x) {
  const auto bits = same_bits<uint32_t>(x);
  const bool nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  return static_cast<uint16_t>(nan ? bits >> 16 | 0x40U : round_off<16>(bits));
}

FOVEAL_SHARED uint16_t to_f16(float x) {
#ifdef __CUDA_ARCH__
  uint16_t rounded;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded) : "f"(x));
  return rounded;
#else
  const uint32_t sign = same_bits<uint32_t>(x) >> 16 & 0x8000U;
  const uint32_t magnitude = same_bits<uint32_t>(x) & 0x7FFFFFFFU;
  uint32_t bits = 0;
  if (magnitude >= 143U << 23) {
    bits = magnitude > 0x7F800000U ? 0x7E00U : 0x7C00U;
  } else if (magnitude >= 113U << 23) {
    bits = round_off<13>(magnitude - (112U << 23));
  } else {
    // Adding a half leaves the subnormal's bits, rounded, at the end of the mantissa.
    bits = same_bits<uint32_t>(same_bits<float>(magnitude) + 0.5F) - same_bits<uint32_t>(0.5F);
  }
  return static_cast<uint16_t>(sign | bits);
#endif
}

/// Reads an f32, f16, bf16 or unscaled fp8 element.
FOVEAL_SHARED float load_number(const std::byte* from, DType t) {
  if (t == DType::f32) return load<float>(from);
  if (t == DType::fp8) return from_fp8(load<uint8_t>(from));
  return t == DType::f16 ? from_f16(load<uint16_t>(from)) : from_bf16(load<uint16_t>(from));
}

/// Writes an f32, f16 or bf16 element.
FOVEAL_SHARED void store_number(std::byte* to, DType t, float x) {
  if (t == DType::f32) {
    store(to, x);
  } else {
    store(to, t == DType::f16 ? to_f16(x) : to_bf16(x));
  }
}

/// Reads one channel of a q8_0 or q4_0 row.
FOVEAL_SHARED float load_blocked(const std::byte* row, DType t, int channel) {
  const int64_t index = channel / kBlockChannels;
  const int within = channel % kBlockChannels;
  const std::byte* block = row + index * (t == DType::q8_0 ? kQ8BlockBytes : kQ4BlockBytes);
  const float scale = from_f16(load<uint16_t>(block));
  if (t == DType::q8_0) return scale * static_cast<float>(load<std::int8_t>(block + 2 + within));
  const int pair = load<uint8_t>(block + 2 + within % 16);
  return scale * static_cast<float>((within < 16 ? pair & 15 : pair >> 4) - 8);
}

/// Where a row of fp8_ds_mla has a latent channel's scale, and where a rotary channel.
FOVEAL_SHARED constexpr int64_t ds_mla_offset(int channel) {
  if (channel < kLatentChannels) return kLatentChannels + channel / kLatentScaleChannels * 4;
  return kDsMlaRotaryOffset + (channel - kLatentChannels) * 2;
}

FOVEAL_SHARED float load_ds_mla(const std::byte* row, int channel) {
  const std::byte* at = row + ds_mla_offset(channel);
  if (channel >= kLatentChannels) return from_bf16(load<uint16_t>(at));
  return from_fp8(load<uint8_t>(row + channel)) * load<float>(at);
}

}  // namespace foveal
