// O += P V over q8_0 and q4_0 values on AVX-512's 16-bit dot products, for results of 16 bits. A
// weight is a probability times a block's scale. The weights of 16 keys are rounded to 16-bit
// integers under their largest, so that together they lose at most 2^-12 of it, as an f16 does.
#pragma once

#include "cpu/kernels/integer_dots.hpp"

#if HWY_TARGET == HWY_AVX3
#define FOVEAL_INTEGER_VALUES

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Of one block of `kLanes` keys.
struct Weights {
  int16_t integers[kStreamRows][kLanes];
  /// The value of 1. It is not finite if a weight is not.
  float units[kStreamRows];
};

/// Of magnitudes, among which NaN counts as the largest.
struct LargestBits {
  HWY_INLINE static Vec of(Vec a, Vec b) { return from_bits(hn::Max(bits_of(a), bits_of(b))); }
};

/// `probabilities` has zeros after `Rows`.
template <int Rows>
HWY_INLINE void round_weights(const Vec (&probabilities)[kStreamRows], Vec scales, Weights& to) {
  Vec sizes[kStreamRows];
  FOVEAL_UNROLL
  for (int r = 0; r < kStreamRows; ++r) sizes[r] = probabilities[r] * hn::Abs(scales);
  // Each 128 bits get the largest of all four rows.
  Vec largest = reduce_within_quads<LargestBits>(sizes);
  largest = LargestBits::of(largest, hn::SwapAdjacentBlocks(largest));
  largest = LargestBits::of(largest, hn::ConcatLowerUpper(Floats(), largest, largest));
  const Vec units = LargestBits::of(largest, splat(0x1p-100F)) * splat(1.0F / 32767);
  const hn::FixedTag<float, kStreamRows> quad;
  hn::StoreU(hn::LowerHalf(quad, hn::LowerHalf(units)), quad, to.units);
  const Vec inverses = splat(1) / units;
  const Vec factors[] = {hn::Broadcast<0>(inverses), hn::Broadcast<1>(inverses),
                         hn::Broadcast<2>(inverses), hn::Broadcast<3>(inverses)};
  FOVEAL_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const Vec weights = hn::CopySignToAbs(sizes[r], scales) * factors[r];
    _mm512_mask_cvtepi32_storeu_epi16(to.integers[r], 0xFFFF,
                                      _mm512_maskz_cvtps_epi32(0xFFFF, weights.raw));
  }
}

/// The values of two keys' blocks, with a channel of both in each lane. q8_0's halves take turns of
/// four channels, and q4_0's second half is 16 times too large.
template <DType T>
HWY_INLINE void pair_codes(const std::byte* first, const std::byte* second, IntVec (&halves)[2]) {
  const hn::Repartition<int16_t, Ints> shorts;
  if constexpr (T == DType::q8_0) {
    const auto a = hn::PromoteTo(shorts, get_as<int8_t, kBlockChannels>(first + 2));
    const auto b = hn::PromoteTo(shorts, get_as<int8_t, kBlockChannels>(second + 2));
    halves[0] = hn::BitCast(Ints(), hn::InterleaveLower(shorts, a, b));
    halves[1] = hn::BitCast(Ints(), hn::InterleaveUpper(shorts, a, b));
  } else {
    const __m512i a = _mm512_maskz_broadcast_i32x4(0xFFFF, get_as<int32_t, 4>(first + 2).raw);
    const __m512i b = _mm512_maskz_broadcast_i32x4(0xFFFF, get_as<int32_t, 4>(second + 2).raw);
    const IntVec order = counting_from(0) * splat_int(0x01010101);
    const hn::Vec<decltype(shorts)> both{_mm512_mask_shuffle_epi8(
        _mm512_shuffle_epi8(a, order.raw), 0xCCCCCCCCCCCCCCCC, b, order.raw)};
    halves[0] = hn::BitCast(Ints(), (both & hn::Set(shorts, 0x0F)) - hn::Set(shorts, 0x08));
    halves[1] = hn::BitCast(Ints(), (both & hn::Set(shorts, 0xF0)) - hn::Set(shorts, 0x80));
  }
}

/// Undoes what `pair_codes` says.
template <DType T>
HWY_INLINE Pair as_channels(Vec first, Vec second) {
  if constexpr (T == DType::q4_0) return {first, second * splat(1.0F / 16)};
  const __m512i low = _mm512_setr_epi32(0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23);
  return {Vec{_mm512_permutex2var_ps(first.raw, low, second.raw)},
          Vec{_mm512_permutex2var_ps(first.raw, (IntVec{low} + splat_int(8)).raw, second.raw)}};
}

/// Adds one block of `kLanes` keys to each row's two `totals`.
template <DType T, int Rows>
HWY_INLINE void add_weighted(const std::byte* const* tokens, int64_t at, const Weights& weights,
                             Vec (&totals)[2 * Rows]) {
  IntVec sums[2 * Rows];
  FOVEAL_UNROLL
  for (IntVec& sum : sums) sum = splat_int(0);
  FOVEAL_UNROLL
  for (int j = 0; j < kLanes; j += 2) {
    IntVec halves[2];
    pair_codes<T>(tokens[j] + at, tokens[j + 1] + at, halves);
    FOVEAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const IntVec pair =
          splat_int(load<int32_t>(reinterpret_cast<const std::byte*>(weights.integers[r] + j)));
      sums[2 * r] = ShortStep::multiply_add(halves[0], pair, sums[2 * r]);
      sums[2 * r + 1] = ShortStep::multiply_add(halves[1], pair, sums[2 * r + 1]);
    }
  }
  FOVEAL_UNROLL
  for (int i = 0; i < 2 * Rows; ++i) {
    totals[i] =
        hn::MulAdd(hn::ConvertTo(Floats(), sums[i]), splat(weights.units[i / 2]), totals[i]);
  }
}

/// P is in `probabilities[row][key]`, for the first `keys` of `kIntegerKeys`.
template <DType T, int Rows>
void add_integers(const Stream& stream, Matrix outs, const float* probabilities, int keys,
                  bool clears_non_finite) {
  constexpr int kMostBlocks = kMaxHeadSize / kBlockChannels;
  const Stream values = stream;
  const int blocks = values.channels / kBlockChannels;
  const int64_t bytes = offset_of<T>(values.channels);
  const int vectors = ceil_div(keys, kLanes);
  // Each stage is done for all blocks, so that the next does not wait for its results.
  uint16_t scales[kMostBlocks][kIntegerKeys];
  for (int block = 0; block < blocks; ++block) {
    const std::byte* const* tokens = opaque(values.tokens);
    const int64_t at = values.offset + block * kBlockBytes<T>;
    HWY_UNROLL(32)
    for (int j = 0; j < kIntegerKeys; ++j)
      scales[block][j] = opaque(load<uint16_t>(tokens[j] + at));
  }

  Weights weights[kMostBlocks][kKeyVectors];
  for (int v = 0, j = 0; v < vectors; ++v, j += kLanes) {
    Vec shares[] = {zero(), zero(), zero(), zero()};
    FOVEAL_UNROLL
    for (int64_t r = 0; r < Rows; ++r) {
      shares[r] = hn::IfThenElseZero(hn::FirstN(Floats(), keys - j),
                                     get(probabilities + r * kScoreStride + j));
    }
    for (int block = 0; block < blocks; ++block) {
      Vec scale = widen<DType::f16>(reinterpret_cast<const std::byte*>(scales[block] + j));
      if (clears_non_finite) scale = hn::IfThenElseZero(hn::IsFinite(scale), scale);
      if (const int line = block * kCacheLine; line < bytes) {
        fetch_near<kLanes>(values.tokens + j, values.offset + bytes + line);
      }
      round_weights<Rows>(shares, scale, weights[block][v]);
    }
  }

  int64_t at = values.offset;
  int64_t fetched = at;
  for (int block = 0; block < blocks; ++block, at += kBlockBytes<T>, outs.data += kBlockChannels) {
    const bool fetches = fetched < at + kBlockBytes<T>;
    Vec totals[2 * Rows];
    FOVEAL_UNROLL
    for (Vec& total : totals) total = zero();
    HWY_UNROLL(1)
    for (int v = 0, j = 0; v < vectors; ++v, j += kLanes) {
      if (fetches) fetch_share<T, kLanes>(values.ahead + j, nullptr, fetched, 0, 0, 1);
      add_weighted<T, Rows>(values.tokens + j, at, weights[block][v], totals);
    }
    if (fetches) fetched += kCacheLine;
    FOVEAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const auto [low, high] = as_channels<T>(totals[2 * r], totals[2 * r + 1]);
      put(outs[r], get(outs[r]) + low);
      put(outs[r] + kLanes, get(outs[r] + kLanes) + high);
    }
  }
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
