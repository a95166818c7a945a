// Decode's products for bf16 queries over an fp8 cache, on AVX-512's bf16 dot products. Each code
// is exactly a bf16, whose two bytes are looked up. Like `unscaled_fp8_pair`, they leave out the
// scales.
#pragma once

#include <bit>

#include "cpu/kernels/dot_steps.hpp"
#include "cpu/kernels/stream.hpp"

#if HWY_TARGET == HWY_AVX3
#define FOVEAL_FP8_WORDS

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

using Bytes = hn::Repartition<uint8_t, Floats>;
using ByteVec = hn::Vec<Bytes>;
inline constexpr int kLookupCodes = sizeof(ByteVec);

/// The bytes of each positive code over `kFp8OverF16`, as a bf16.
struct alignas(ByteVec) Fp8Table {
  static constexpr int kCodes = 128;
  uint8_t low[kCodes] = {};
  uint8_t high[kCodes] = {};

  constexpr explicit Fp8Table(float for_nan) {
    for (int code = 0; code < kCodes; ++code) {
      const int steps = code < 8 ? code : (8 + code % 8) << (code / 8 - 1);
      const float value = static_cast<float>(steps) * 0x1p-9F / kFp8OverF16;
      const auto bits = std::bit_cast<uint32_t>(code == kCodes - 1 ? for_nan : value);
      low[code] = bits >> 16;
      high[code] = bits >> 24;
    }
  }
};

template <bool ClearsNan>
inline constexpr Fp8Table kFp8Table(ClearsNan ? 0 : std::numeric_limits<float>::quiet_NaN());

// Instructions beyond Highway's target are assembly for the reason in dot_steps.hpp.
HWY_INLINE ByteVec permute_bytes(ByteVec x, const uint8_t* order) {
  asm("vpermb %1, %2, %0" : "=v"(x.raw) : "v"(x.raw), "v"(hn::LoadU(Bytes(), order).raw));
  return x;
}

/// By the low 7 bits of each code.
HWY_INLINE ByteVec look_up(const uint8_t* table, ByteVec codes) {
  asm("vpermi2b %2, %1, %0"
      : "+v"(codes.raw)
      : "v"(hn::Load(Bytes(), table).raw), "v"(hn::Load(Bytes(), table + kLookupCodes).raw));
  return codes;
}

/// Of each 16 codes, the first 8 go to the low vector and the others to the high one.
HWY_INLINE Pair as_bf16(ByteVec codes, const Fp8Table& table) {
  const Bytes d;
  const ByteVec low = look_up(table.low, codes);
  const ByteVec high = look_up(table.high, codes) | (codes & hn::Set(d, 0x80));
  return {hn::BitCast(Floats(), hn::InterleaveLower(d, low, high)),
          hn::BitCast(Floats(), hn::InterleaveUpper(d, low, high))};
}

/// Stores the two halves of `x` as bf16, `distance` bytes apart. Returns what the rounding lost.
HWY_INLINE Vec put_halves(Vec x, std::byte* to, int64_t distance) {
  hn::Vec<hn::Rebind<uint16_t, Floats>> rounded;
  asm("vcvtneps2bf16 %1, %0" : "=v"(rounded.raw) : "v"(x.raw));
  const hn::FixedTag<uint16_t, kLanes / 2> half;
  put_bytes(to, hn::LowerHalf(half, rounded));
  put_bytes(to + distance, hn::UpperHalf(half, rounded));
  return x - from_bits(hn::ShiftLeft<16>(hn::PromoteTo(Ints(), rounded)));
}

/// Replaces a query's floats by bf16, in the order of `as_bf16`.
inline void narrow_query(float* query, int channels) {
  auto* to = reinterpret_cast<std::byte*>(query);
  for (int c = 0; c < channels; c += kLookupCodes, to += sizeof(Pair)) {
    Vec x[kLookupCodes / kLanes];
    for (int i = 0; i < std::ssize(x); ++i) x[i] = get(query + c + int64_t{i} * kLanes);
    for (int64_t i = 0; i < std::ssize(x); ++i) put_halves(x[i], to + i * kLanes, sizeof(Vec));
  }
}

HWY_INLINE Pair key_words(const std::byte* step, int /*within*/, const float* /*factor*/,
                          const float* /*halves*/) {
  return as_bf16(get_as<uint8_t, kLookupCodes>(step), kFp8Table<false>);
}

/// S = Q K^T. Two codes are one lane, and take the room of one bf16.
template <int Rows>
void dot_fp8_words(const Stream& keys, Matrix queries, float* scores) {
  Stream words = keys;
  words.channels /= 2;
  dot_keys<DType::bf16, Rows, key_words, Bf16Step>(words, queries, scores);
}

/// Replaces each stream's probabilities by one or two bf16 terms that add up to them.
template <int Terms>
void split_probabilities(float* probabilities, int keys) {
  for (int j = 0; j < keys; j += kLanes) {
    auto* to = reinterpret_cast<std::byte*>(probabilities + j);
    Vec rest = get(probabilities + j);
    for (int term = 0; term < Terms; ++term, to += kStreamKeys * sizeof(uint16_t)) {
      rest = put_halves(rest, to, kStreamKeys * sizeof(float));
    }
  }
}

/// A pair of channels of two keys, with a channel of both in each lane.
HWY_INLINE Pair value_words(const std::byte* first, const std::byte* second,
                            const Fp8Table& table) {
  static constexpr auto kOrder = [] {
    std::array<uint8_t, kLookupCodes> order{};
    for (int i = 0; i < kLookupCodes; ++i) {
      order[i] = i % 2 * kPairChannels + i / 8 % 2 * kLanes + i / 16 * 4 + i / 2 % 4;
    }
    return order;
  }();
  const ByteVec codes = hn::Combine(Bytes(), get_as<uint8_t, kPairChannels>(second),
                                    get_as<uint8_t, kPairChannels>(first));
  return as_bf16(permute_bytes(codes, kOrder.data()), table);
}

/// O += P V, after `split_probabilities`.
template <int Rows, int Terms, bool ClearsNan>
void add_fp8_words(const Stream& stream, Matrix outs, float* probabilities) {
  const Stream values = stream;
  const std::byte* tokens[kStreamKeys];
  std::copy_n(values.tokens, kStreamKeys, tokens);
  for (int c = 0; c < values.channels; c += kPairChannels) {
    const int64_t at = values.offset + c;
    if (c % kCacheLine == 0)
      fetch_share<DType::fp8, kStreamKeys>(values.ahead, tokens, at, 0, 0, 1);
    Pair sums[Rows];
    FOVEAL_UNROLL
    for (Pair& sum : sums) sum = {zero(), zero()};
    FOVEAL_UNROLL
    for (int j = 0; j < kStreamKeys; j += 2) {
      const auto [low, high] =
          value_words(tokens[j] + at, tokens[j + 1] + at, kFp8Table<ClearsNan>);
      FOVEAL_UNROLL
      for (int i = 0; i < Terms * Rows; ++i) {
        const int r = i % Rows;
        const Vec p = splat(probabilities[r * kScoreStride + (i / Rows * kStreamKeys + j) / 2]);
        sums[r] = {Bf16Step::multiply_add(p, low, sums[r].low),
                   Bf16Step::multiply_add(p, high, sums[r].high)};
      }
    }
    FOVEAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      put(outs[r] + c, get(outs[r] + c) + sums[r].low);
      put(outs[r] + c + kLanes, get(outs[r] + c + kLanes) + sums[r].high);
    }
  }
}

template <int Terms, bool ClearsNan>
inline constexpr StreamKernel kAddFp8Words[] = {
    add_fp8_words<1, Terms, ClearsNan>, add_fp8_words<2, Terms, ClearsNan>,
    add_fp8_words<3, Terms, ClearsNan>, add_fp8_words<4, Terms, ClearsNan>};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
