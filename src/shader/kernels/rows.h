// Arrays of any strides and format, one element at a time. It agrees with core/problem.hpp.
#pragma once

#include "shader/kernels/memory.h"

namespace kernels {

FOVEAL_CONSTANT int kBlockChannels = 32;
FOVEAL_CONSTANT int kQ8BlockBytes = 34;
FOVEAL_CONSTANT int kQ4BlockBytes = 18;
FOVEAL_CONSTANT int kMixedChannels = 64;

/// (sequence, token), (0, token) when packed, or (page, token in the page).
struct Slot {
  int outer;
  int token;
};

FOVEAL_INLINE int64_t offset_of(const constant Array& a, int i, int j = 0, int k = 0, int l = 0) {
  return i * a.strides[0] + j * a.strides[1] + k * a.strides[2] + l * a.strides[3];
}

FOVEAL_INLINE Address at(const constant Array& a, int i, int j = 0, int k = 0, int l = 0) {
  return a.data + offset_of(a, i, j, k, l);
}

FOVEAL_INLINE Address at(const constant Array& a, Slot slot, int k = 0, int l = 0) {
  return at(a, slot.outer, slot.token, k, l);
}

FOVEAL_INLINE int integer(const constant Array& a, int i, int j = 0, int k = 0) {
  return load<int>(at(a, i, j, k));
}

/// The format is f32, f16 or bf16.
FOVEAL_INLINE float load_number(Address from, Format format) {
  if (format == Format::f32) return load<float>(from);
  const uint bits = load<ushort>(from);
  return format == Format::f16 ? Number<half>::from(bits) : Number<bfloat>::from(bits);
}

FOVEAL_INLINE float number(const constant Array& a, int i, int j = 0, int k = 0, int l = 0) {
  return load_number(at(a, i, j, k, l), a.format);
}

FOVEAL_INLINE void store_number(Address to, Format format, float x) {
  if (format == Format::f32) {
    store(to, x);
  } else {
    store(to, format == Format::f16 ? Number<half>::to(x) : Number<bfloat>::to(x));
  }
}

// These two build an f32 from integers. Through f16 the small codes would be subnormal, which a GPU
// may flush to zero.

/// The low byte as e4m3, which has no infinity and one NaN.
FOVEAL_INLINE float from_fp8(uint bits) {
  const uint code = bits & 0x7F;
  const uint finite = code < 8 ? as_type<uint>(float(code) / 512) : (code << 20) + (120U << 23);
  return as_type<float>((bits & 0x80) << 24 | (code == 0x7F ? 0x7FC00000U : finite));
}

/// The low four bits as e2m1.
FOVEAL_INLINE float from_fp4(uint bits) {
  const uint code = bits & 7;
  return as_type<float>((bits & 8) << 28 |
                        (code < 2 ? code * (126U << 23) : (code << 22) + (126U << 23)));
}

FOVEAL_INLINE float from_e8m0(uint bits) {
  return as_type<float>(bits << 23 | (bits == 0 || bits == 0xFF ? 1U << 22 : 0));
}

FOVEAL_INLINE float from_q8(uint bits) { return float(as_type<int>(bits << 24) >> 24); }
FOVEAL_INLINE float from_q4(uint bits) { return float(int(bits & 15) - 8); }

/// Swizzled scales lie in tiles of 128 tokens by 4 columns.
FOVEAL_INLINE Address swizzled_scale(const constant Rows& rows, int64_t token, int column) {
  const int64_t tile = (token >> 7) * ceil_div(rows.swizzled_columns, 4) + column / 4;
  return rows.scales.data + tile * 512 + (token & 31) * 16 + (token >> 5 & 3) * 4 + column % 4;
}

FOVEAL_INLINE Address scale_at(const constant Rows& rows, Slot slot, int head, int block) {
  if (rows.swizzled_columns == 0) return at(rows.scales, slot, head, block);
  return swizzled_scale(rows, int64_t(slot.outer) * rows.token_count + slot.token,
                        head * rows.scales_per_row + block);
}

FOVEAL_INLINE float global_scale(const constant Rows& rows) {
  return rows.global_scale == nullptr ? 1.0F : load<float>(rows.global_scale);
}

FOVEAL_INLINE float fp8_factor(const constant Rows& rows, Slot slot, int head, int channel) {
  if (rows.scales.data == nullptr) return 1;
  return load<float>(at(rows.scales, slot, head, channel / rows.channels_per_scale));
}

/// The value is the product of the two.
struct Element {
  float code;
  float factor;
};

FOVEAL_INLINE Element element_of(const constant Rows& rows, Slot slot, int head, int channel) {
  const Format format = rows.values.format;
  Address row = at(rows.values, slot, head);
  if (format == Format::q8_0 || format == Format::q4_0) {
    const bool is_q8 = format == Format::q8_0;
    Address block = row + channel / kBlockChannels * (is_q8 ? kQ8BlockBytes : kQ4BlockBytes);
    const uint bits = load<uchar>(block + 2 + channel % (is_q8 ? 32 : 16));
    return {is_q8 ? from_q8(bits) : from_q4(bits >> (channel & 16) / 4), load_number<half>(block)};
  }
  if (format == Format::nvfp4) {
    const float scale = from_fp8(load<uchar>(scale_at(rows, slot, head, channel / 16)));
    return {from_fp4(load<uchar>(row + channel / 2) >> channel % 2 * 4),
            scale / global_scale(rows)};
  }
  if (format == Format::fp8_bf16) {
    const int wide = channel - rows.scales_per_row * kMixedChannels;
    if (wide >= 0) return {load_number<bfloat>(row + channel + wide), 1};
    return {from_fp8(load<uchar>(row + channel)),
            from_e8m0(load<uchar>(scale_at(rows, slot, head, channel / kMixedChannels)))};
  }
  Address from = row + channel * rows.values.strides[3];
  if (format != Format::fp8) return {load_number(from, format), 1};
  return {from_fp8(load<uchar>(from)), fp8_factor(rows, slot, head, channel)};
}

FOVEAL_INLINE float value_of(const constant Rows& rows, Slot slot, int head, int channel) {
  const Element element = element_of(rows, slot, head, channel);
  return element.code * element.factor;
}

/// One of `rows.outer_count * rows.token_count * heads` rows.
struct RowIndex {
  Slot slot;
  int head;
};

FOVEAL_INLINE RowIndex row_index(const constant Rows& rows, int heads, int row) {
  return {{row / heads / rows.token_count, row / heads % rows.token_count}, row % heads};
}

}  // namespace kernels
