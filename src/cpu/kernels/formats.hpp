// Between the stored formats and f32 vectors. These agree with core/numbers.hpp.
#pragma once

#include "cpu/kernels/simd.hpp"
#include "cpu/tables.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Whether the instruction set converts f16. Highway's stand-ins drop infinities and truncate.
inline constexpr bool kConvertsF16 = HWY_ARCH_ARM_A64 || kLanes > 4;

/// Two vectors of adjacent channels. A pair never spans two blocks of a quantized row.
inline constexpr int kPairChannels = 2 * kLanes;
struct Pair {
  Vec low;
  Vec high;

  [[nodiscard]] HWY_INLINE Pair times(Vec factor) const { return {factor * low, factor * high}; }
};

template <class Halves>
HWY_INLINE Vec widen_f16(Halves bits) {
  const Vec x = hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
  if constexpr (kConvertsF16) return x;
  return hn::IfThenElse(hn::Abs(x) >= splat(65536), x | splat(kInfinity), x);
}

/// e4m3 codes, each widened with its sign, as the f16 bits of a 256th of their values.
template <class Shorts>
HWY_INLINE Shorts fp8_as_f16(Shorts codes) {
  const hn::DFromV<Shorts> d;
  const Shorts bits = hn::ShiftLeft<7>(codes);
  // The exponent's top bit holds a copy of the sign. Only a NaN's carry flips it in the sum.
  return bits ^ ((bits + hn::Set(d, 0x80)) & hn::Set(d, 0x4000));
}
inline constexpr float kFp8OverF16 = 256;

/// `kLanes` adjacent elements. fp8 comes without its scale.
template <DType T>
HWY_INLINE Vec widen(const std::byte* from) {
  if constexpr (T == DType::f32) {
    return get_as<float>(from);
  } else if constexpr (T == DType::f16) {
    return widen_f16(get_as<uint16_t>(from));
  } else if constexpr (T == DType::bf16) {
    return from_bits(hn::ShiftLeft<16>(hn::PromoteTo(Ints(), get_as<uint16_t>(from))));
  } else {
    const hn::Rebind<int16_t, Floats> shorts;
    return widen_f16(fp8_as_f16(hn::PromoteTo(shorts, get_as<int8_t>(from)))) * splat(kFp8OverF16);
  }
}

/// A pair of fp8 elements over `kFp8OverF16`.
HWY_INLINE Pair widen_fp8_pair(const std::byte* from) {
  const hn::Repartition<int16_t, Floats> shorts;
  const hn::Half<decltype(shorts)> half;
  const auto bits = fp8_as_f16(hn::PromoteTo(shorts, get_as<int8_t, kPairChannels>(from)));
  return {widen_f16(hn::LowerHalf(half, bits)), widen_f16(hn::UpperHalf(half, bits))};
}

/// A pair of e2m1 elements, doubled.
HWY_INLINE Pair widen_doubled_fp4(const std::byte* from) {
  alignas(16) static constexpr int8_t kDoubled[] = {0, 1,  2,  3,  4,  6,  8,  12,
                                                    0, -1, -2, -3, -4, -6, -8, -12};
  const hn::Rebind<uint16_t, Floats> shorts;
  const hn::FixedTag<int8_t, kPairChannels> bytes;
  const hn::Half<decltype(bytes)> half;
  const auto both = hn::PromoteTo(shorts, get_as<uint8_t>(from));
  const auto codes = hn::BitCast(bytes, (both | hn::ShiftLeft<4>(both)) & hn::Set(shorts, 0x0F0F));
  const auto values = hn::TableLookupBytes(
      hn::LoadDup128(hn::FixedTag<int8_t, std::max(kPairChannels, 16)>(), kDoubled), codes);
  return {hn::ConvertTo(Floats(), hn::PromoteTo(Ints(), hn::LowerHalf(half, values))),
          hn::ConvertTo(Floats(), hn::PromoteTo(Ints(), hn::UpperHalf(half, values)))};
}

template <DType T>
inline constexpr int64_t kBlockBytes = T == DType::q8_0 ? kQ8BlockBytes : kQ4BlockBytes;

/// Where the pair that starts at `channel` begins, or its block does.
template <DType T>
HWY_INLINE int64_t offset_of(int channel) {
  if constexpr (is_blocked(T))
    return static_cast<unsigned>(channel) / kBlockChannels * kBlockBytes<T>;
  if constexpr (T == DType::nvfp4) return channel / 2;
  return int64_t{channel} * stride_bytes(T);
}

/// The values of a block with this scale, from channel `within` on.
template <DType T>
HWY_INLINE Vec block_values(const std::byte* block, int within, Vec scale) {
  if constexpr (T == DType::q8_0) {
    return scale *
           hn::ConvertTo(Floats(), hn::PromoteTo(Ints(), get_as<int8_t>(block + 2 + within)));
  } else {
    const IntVec bytes = hn::PromoteTo(Ints(), get_as<uint8_t>(block + 2 + (within & 15)));
    const IntVec codes = within < 16 ? bytes : hn::ShiftRight<4>(bytes);
#if HWY_TARGET == HWY_AVX3
    // One vector holds the values of all 16 codes, and a lookup reads only an index's low 4 bits.
    const Vec values = scale * hn::ConvertTo(Floats(), counting_from(-8));
    return Vec{_mm512_maskz_permutexvar_ps(0xFFFF, codes.raw, values.raw)};
#else
    const IntVec low_bits = within < 16 ? codes & splat_int(15) : codes;
    return scale * hn::ConvertTo(Floats(), low_bits - splat_int(8));
#endif
  }
}

HWY_INLINE Vec block_scale(const std::byte* block) {
  return widen_f16(hn::Set(hn::Rebind<uint16_t, Floats>(), load<uint16_t>(block)));
}

template <DType T>
HWY_INLINE Pair get_pair(const std::byte* row, int channel) {
  const std::byte* from = row + offset_of<T>(channel);
  if constexpr (T == DType::fp8) {
    return widen_fp8_pair(from).times(splat(kFp8OverF16));
  } else {
    return {widen<T>(from), widen<T>(from + offset_of<T>(kLanes))};
  }
}

template <DType T>
HWY_INLINE void read_numbers_as(const std::byte* from, int64_t stride, int count, float* to) {
  int c = 0;
  if constexpr (is_blocked(T)) {
    for (; c < count; c += kBlockChannels, from += kBlockBytes<T>) {
      const Vec scale = block_scale(from);
      for (int i = 0; i < kBlockChannels; i += kLanes) {
        put(to + c + i, block_values<T>(from, i, scale));
      }
    }
  } else {
    if (stride == stride_bytes(T)) {
      for (; c + kPairChannels <= count; c += kPairChannels) {
        const auto [low, high] = get_pair<T>(from, c);
        put(to + c, low);
        put(to + c + kLanes, high);
      }
      for (; c + kLanes <= count; c += kLanes) put(to + c, widen<T>(from + c * stride));
    }
    for (; c < count; ++c) to[c] = load_number(from + c * stride, T);
  }
}

/// Converts `count` elements that lie `stride` bytes apart.
inline void read_numbers(const std::byte* from, DType dtype, int64_t stride, int count, float* to) {
  using enum DType;
  switch (dtype) {
    case f32:
      return read_numbers_as<f32>(from, stride, count, to);
    case f16:
      return read_numbers_as<f16>(from, stride, count, to);
    case bf16:
      return read_numbers_as<bf16>(from, stride, count, to);
    case fp8:
      return read_numbers_as<fp8>(from, stride, count, to);
    case q8_0:
      return read_numbers_as<q8_0>(from, stride, count, to);
    default:
      return read_numbers_as<q4_0>(from, stride, count, to);
  }
}

/// Whether rows are whole pairs of adjacent floating-point numbers, without scales.
HWY_INLINE bool is_plain(const Rows& rows, int channels) {
  return is_float(rows.dtype) && rows.has_adjacent_channels() && !rows.scales &&
         channels % kPairChannels == 0;
}

template <DType T, class RowAt>
HWY_INLINE void read_plain_rows_as(RowAt row_at, int count, int channels, Matrix to) {
  for (int r = 0; r < count; ++r) {
    const std::byte* from = row_at(r);
    for (int c = 0; c < channels; c += kPairChannels) {
      const auto [low, high] = get_pair<T>(from, c);
      put(to[r] + c, low);
      put(to[r] + c + kLanes, high);
    }
  }
}

/// Converts `count` plain rows, each at `row_at(r)`. One tight loop keeps many loads in flight.
template <class RowAt>
void read_plain_rows(DType dtype, RowAt row_at, int count, int channels, Matrix to) {
  using enum DType;
  if (dtype == f32) return read_plain_rows_as<f32>(row_at, count, channels, to);
  if (dtype == f16) return read_plain_rows_as<f16>(row_at, count, channels, to);
  read_plain_rows_as<bf16>(row_at, count, channels, to);
}

using RowOfFloats = float[padded(kMaxHeadSize)];

HWY_NOINLINE inline void read_with_scale_bytes(const Rows& rows, Slot slot, int head, int channels,
                                               float* to) {
  const std::byte* row = rows.row(slot, head);
  const int width = rows.channels_per_scale;
  if (rows.dtype == DType::nvfp4) {
    const auto& pairs = fp4_pairs();
    for (int c = 0; c < channels; c += 2) {
      memcpy(to + c, pairs[load<uint8_t>(row + c / 2)].data(), 2 * sizeof(float));
    }
  }
  for (int c = 0, block = 0; c < channels; c += width, ++block) {
    if (rows.dtype == DType::fp8_bf16) {
      const DType codes = block < rows.scales_per_row ? DType::fp8 : DType::bf16;
      read_numbers(row + c, codes, stride_bytes(codes), width, to + c);
    }
    scale_floats(to + c, width, rows.factor(slot, head, block));
  }
}

HWY_NOINLINE inline void read_ds_mla(const std::byte* row, float* to) {
  for (int c = 0; c < kLatentChannels; c += kLatentScaleChannels) {
    read_numbers(row + c, DType::fp8, 1, kLatentScaleChannels, to + c);
    scale_floats(to + c, kLatentScaleChannels, load<float>(row + ds_mla_offset(c)));
  }
  read_numbers(row + kDsMlaRotaryOffset, DType::bf16, 2, kMixedChannels, to + kLatentChannels);
}

/// Dequantizes a row, and pads it with zeros to a whole pair.
HWY_INLINE void read_row(const Rows& rows, Slot slot, int head, int channels, float* to) {
  if (channels % kPairChannels != 0) clear_vectors(to + (channels & -kPairChannels), kPairChannels);
  if (has_scale_bytes(rows.dtype)) return read_with_scale_bytes(rows, slot, head, channels, to);
  if (rows.dtype == DType::fp8_ds_mla) return read_ds_mla(rows.row(slot, head), to);
  read_numbers(rows.row(slot, head), rows.dtype, rows.channel_stride, channels, to);
  if (!rows.scales) return;
  for (int c = 0, block = 0; c < channels; c += rows.channels_per_scale, ++block) {
    scale_floats(to + c, rows.channels_per_scale,
                 rows.scales.number(slot.outer, slot.token, head, block));
  }
}

/// Rounds to nearest, with ties to even.
HWY_INLINE auto narrow_to_bf16(Vec x) {
  // Highway's own NaN has all bits set, and would round up to -0.
  const hn::RebindToUnsigned<Floats> words;
  const auto bits = hn::BitCast(words, hn::IfThenElse(hn::IsNaN(x), splat(NAN), x));
  const auto odd = hn::ShiftRight<16>(bits) & hn::Set(words, 1);
  const auto rounded = hn::ShiftRight<16>(bits + hn::Set(words, 0x7FFF) + odd);
  return hn::TruncateTo(hn::Rebind<uint16_t, Floats>(), rounded);
}

/// Stores `factor * from` as f32, f16 or bf16 elements that lie `stride` bytes apart.
inline void write_numbers(const float* from, float factor, int count, std::byte* to, DType dtype,
                          int64_t stride) {
  int c = 0;
  if (stride == stride_bytes(dtype) && (kConvertsF16 || dtype != DType::f16)) {
    for (; c + kLanes <= count; c += kLanes) {
      const Vec x = get(from + c) * splat(factor);
      if (dtype == DType::f32) {
        put_bytes(to + c * stride, x);
      } else if (dtype == DType::bf16) {
        put_bytes(to + c * stride, narrow_to_bf16(x));
      } else {
        put_bytes(to + c * stride, hn::DemoteTo(hn::Rebind<hwy::float16_t, Floats>(), x));
      }
    }
  }
  for (; c < count; ++c) store_number(to + c * stride, dtype, from[c] * factor);
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
