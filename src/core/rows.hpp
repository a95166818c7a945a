// Arrays as kernels read them.
#pragma once

#include "core/numbers.hpp"

namespace foveal {

/// An optional array. Strides are in bytes, and zero on broadcast axes.
template <int Rank>
struct View {
  std::byte* data = nullptr;
  int64_t strides[Rank] = {};
  DType dtype = DType::f32;
  bool present = false;

  FOVEAL_SHARED explicit operator bool() const { return present; }
  /// A bit that it is present, and after that one for each axis that it is not broadcast along.
  [[nodiscard]] int axes() const {
    int bits = present ? 1 : 0;
    for (int axis = 0; present && axis < Rank; ++axis) bits |= strides[axis] != 0 ? 2 << axis : 0;
    return bits;
  }

  template <class... Index>
  [[nodiscard]] FOVEAL_SHARED std::byte* at(Index... index) const {
    static_assert(sizeof...(Index) == Rank);
    int64_t offset = 0;
    int axis = 0;
    ((offset += index * strides[axis++]), ...);
    return data + offset;
  }
  template <class... Index>
  [[nodiscard]] FOVEAL_SHARED int32_t integer(Index... index) const {
    return load<int32_t>(at(index...));
  }
  /// `integer` for an array that may be int64. What is beyond int32 stays out of every range.
  template <class... Index>
  [[nodiscard]] FOVEAL_SHARED int32_t saturated(Index... index) const {
    if (dtype != DType::i64) return integer(index...);
    return static_cast<int32_t>(clamp<int64_t>(load<int64_t>(at(index...)), INT32_MIN, INT32_MAX));
  }
  template <class... Index>
  [[nodiscard]] FOVEAL_SHARED bool flag(Index... index) const {
    return load<uint8_t>(at(index...)) != 0;
  }
  template <class... Index>
  [[nodiscard]] FOVEAL_SHARED float number(Index... index) const {
    return load_number(at(index...), dtype);
  }
};

/// Where a token is stored: (sequence, token) when dense, (0, token) when packed and
/// (page, token in the page) when paged.
struct Slot {
  int outer = 0;
  int token = 0;
};

/// Queries, keys, values or outputs, as [outer, token, head, channel]. Strides are in bytes.
struct Rows {
  std::byte* data = nullptr;
  int64_t outer_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t channel_stride = 0;
  int outer_count = 0;
  int token_count = 0;
  DType dtype = DType::f32;
  /// [outer, token, head, channel / channels_per_scale].
  int channels_per_scale = 1;
  View<4> scales;
  /// For nvfp4: an f32 that divides the values, or null.
  std::byte* global_scale = nullptr;
  /// For the formats with scale bytes: how many a row has.
  int scales_per_row = 0;
  /// Nonzero if they are swizzled: how many a token has.
  int swizzled_columns = 0;

  [[nodiscard]] FOVEAL_SHARED std::byte* row(Slot slot, int head) const {
    return data + slot.outer * outer_stride + slot.token * token_stride + head * head_stride;
  }
  [[nodiscard]] FOVEAL_SHARED bool has_adjacent_channels() const {
    return channel_stride == stride_bytes(dtype);
  }
  /// Swizzled scales lie in tiles of 128 rows by 4 columns.
  [[nodiscard]] FOVEAL_SHARED std::byte* swizzled_scale(int64_t row, int column) const {
    const int64_t tile = (row >> 7) * ceil_div(swizzled_columns, 4) + (column >> 2);
    return scales.data + tile * 512 + (row & 31) * 16 + (row >> 5 & 3) * 4 + (column & 3);
  }
  [[nodiscard]] FOVEAL_SHARED std::byte* scale_at(Slot slot, int head, int block) const {
    if (swizzled_columns == 0) return scales.at(slot.outer, slot.token, head, block);
    return swizzled_scale(int64_t{slot.outer} * token_count + slot.token,
                          head * scales_per_row + block);
  }
  [[nodiscard]] FOVEAL_SHARED float divisor() const {
    return global_scale == nullptr ? 1 : load<float>(global_scale);
  }
  /// In the formats with scale bytes, an element is its `code` times its block's `factor`.
  [[nodiscard]] FOVEAL_SHARED float factor(Slot slot, int head, int block) const {
    if (block >= scales_per_row) return 1;
    const auto bits = load<uint8_t>(scale_at(slot, head, block));
    return dtype == DType::nvfp4 ? from_fp8(bits) / divisor() : from_e8m0(bits);
  }
  [[nodiscard]] FOVEAL_SHARED float code(const std::byte* row, int channel) const {
    if (dtype == DType::nvfp4) return from_fp4(load<uint8_t>(row + channel / 2) >> channel % 2 * 4);
    const int wide = channel - scales_per_row * kMixedChannels;
    return wide < 0 ? from_fp8(load<uint8_t>(row + channel))
                    : from_bf16(load<uint16_t>(row + channel + wide));
  }
  /// One element, dequantized.
  [[nodiscard]] FOVEAL_SHARED float number(Slot slot, int head, int channel) const {
    if (is_blocked(dtype)) return load_blocked(row(slot, head), dtype, channel);
    if (dtype == DType::fp8_ds_mla) return load_ds_mla(row(slot, head), channel);
    if (has_scale_bytes(dtype)) {
      return code(row(slot, head), channel) * factor(slot, head, channel / channels_per_scale);
    }
    const float x = load_number(row(slot, head) + channel * channel_stride, dtype);
    if (!scales) return x;
    return x * scales.number(slot.outer, slot.token, head, channel / channels_per_scale);
  }
};

}  // namespace foveal
