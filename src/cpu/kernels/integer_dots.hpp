// S = Q K^T over q8_0 and q4_0 keys, on integer dot products. Each block of a query becomes 24-bit
// integers in three digits of a byte, which keeps f32's precision of its largest channels. A lane
// holds one key, so a block's sums are exact, and are scaled once.
#pragma once

#include "cpu/kernels/dot_steps.hpp"
#include "cpu/kernels/stream.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// The vectors of keys that share each load of a query's digits.
inline constexpr int kKeyVectors = kRegisters / 16;
/// The keys in a stream of `dot_integers`.
inline constexpr int kIntegerKeys = kKeyVectors * kLanes;

#ifdef FOVEAL_BYTE_STEP
inline constexpr int kDigits = 3;

/// A block of a query, in the place of its floats.
struct QueryBlock {
  int8_t digits[kDigits][kBlockChannels];
  /// What cancels `code_offset` in each digit's sum.
  int32_t corrections[kDigits];
  /// The value of 1 in the lowest two digits.
  float units[2];
};
static_assert(sizeof(QueryBlock) <= kBlockChannels * sizeof(float));

/// By how much a key's codes exceed their values when they are multiplied.
constexpr int code_offset(DType keys) {
  if (keys == DType::q4_0) return 8;
  return ByteStep::kTakesSignedCodes ? 0 : 128;
}

HWY_INLINE float largest_in_block(const float* x) {
  Vec largest = zero();
  for (int c = 0; c < kBlockChannels; c += kLanes) largest = hn::Max(largest, hn::Abs(get(x + c)));
  return max_of(largest);
}

/// Whether a block is finite, far from f32's limits, and not so far ruled by a few channels that
/// most others would lose precision.
inline bool fits_digits(const float* x) {
  const float largest = largest_in_block(x);
  size_t faint = 0;
  for (int c = 0; c < kBlockChannels; c += kLanes) {
    const Vec size = hn::Abs(get(x + c));
    if (!hn::AllTrue(Floats(), size < splat(0x1p60F))) return false;
    faint += hn::CountTrue(Floats(), hn::And(size > zero(), size < splat(largest / 32)));
  }
  return largest == 0 || (largest > 0x1p-60F && faint <= kBlockChannels / 2);
}

/// Returns how many channels have a lowest digit.
inline size_t write_digits(float* x, int offset) {
  // A power of 2, so that nothing but the last bits is rounded. Digits reach only 127 upwards.
  constexpr uint32_t kExponent = 0x7F800000;
  const float reach = std::max(largest_in_block(x), 0x1p-60F) * (128.0F / 127);
  const float unit = same_bits<float>(same_bits<uint32_t>(reach) & kExponent) * 0x1p-22F;
  QueryBlock block{.digits = {}, .corrections = {}, .units = {unit, 256 * unit}};
  size_t lowest = 0;
  IntVec sums[kDigits] = {splat_int(0), splat_int(0), splat_int(0)};
  for (int c = 0; c < kBlockChannels; c += kLanes) {
    IntVec rest = hn::NearestInt(get(x + c) * splat(1 / unit));
    for (int i = 0; i < kDigits; ++i) {
      const IntVec digit = hn::ShiftRight<24>(hn::ShiftLeft<24>(rest));
      const hn::Rebind<int8_t, Ints> bytes;
      hn::StoreU(hn::DemoteTo(bytes, digit), bytes, block.digits[i] + c);
      if (i == 0) lowest += hn::CountTrue(Ints(), digit != splat_int(0));
      sums[i] += digit;
      rest = hn::ShiftRight<8>(rest - digit);
    }
  }
  for (int i = 0; i < kDigits; ++i) {
    block.corrections[i] = -offset * hn::GetLane(hn::SumOfLanes(Ints(), sums[i]));
  }
  memcpy(x, &block, sizeof(block));
  return lowest;
}

/// Replaces the queries by `QueryBlock`s and returns 3, or 0 if any does not fit. It returns 2
/// where two digits hold most of each row exactly, as they do 16-bit numbers of like size.
inline int make_integers(Matrix queries, int rows, int channels, DType keys) {
  for (int r = 0; r < rows; ++r) {
    for (int c = 0; c < channels; c += kBlockChannels) {
      if (!fits_digits(queries[r] + c)) return 0;
    }
  }
  int digits = 2;
  for (int r = 0; r < rows; ++r) {
    size_t inexact = 0;
    for (int c = 0; c < channels; c += kBlockChannels) {
      inexact += write_digits(queries[r] + c, code_offset(keys));
    }
    if (4 * inexact > static_cast<size_t>(channels)) digits = kDigits;
  }
  return digits;
}

inline constexpr int kBlockWords = kBlockChannels / 4;
template <DType T>
inline constexpr int kBlockParts = T == DType::q8_0 ? 2 : 1;

/// The codes of every fourth token's block, 16 bytes of each side by side, and the blocks' scales.
template <class V, size_t Parts>
HWY_INLINE void get_parts(const std::byte* const* tokens, int64_t at, V (&parts)[Parts],
                          uint16_t* scales) {
  constexpr size_t kHalf = sizeof(V) / sizeof(float) / 2;
  if constexpr (kHalf == 2) {
    const std::byte* block = *tokens + at;
    *scales = opaque(load<uint16_t>(block));
    for (size_t i = 0; i < Parts; ++i) parts[i] = get_as<float, 4>(block + 2 + sizeof(V) * i);
  } else {
    hn::Vec<hn::FixedTag<float, kHalf>> low[Parts];
    hn::Vec<hn::FixedTag<float, kHalf>> high[Parts];
    get_parts(tokens, at, low, scales);
    get_parts(tokens + kHalf, at, high, scales + kHalf);
    for (size_t i = 0; i < Parts; ++i) parts[i] = hn::Combine(hn::DFromV<V>(), high[i], low[i]);
  }
}

/// The block at `at` of `kLanes` keys. Each vector has four channels of all of them.
template <DType T>
HWY_INLINE void get_codes(const std::byte* const* tokens, int64_t at, IntVec* codes,
                          uint16_t* scales) {
  Vec words[kBlockParts<T>][4];
  FOVEAL_UNROLL
  for (int i = 0; i < 4; ++i) {
    Vec parts[kBlockParts<T>];
    get_parts(tokens + i, at, parts, scales + i);
    for (int part = 0; part < kBlockParts<T>; ++part) words[part][i] = parts[part];
  }
  FOVEAL_UNROLL
  for (int part = 0; part < kBlockParts<T>; ++part) {
    transpose_quads(words[part]);
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const IntVec bytes = bits_of(words[part][i]);
      if constexpr (T == DType::q8_0) {
        codes[4 * part + i] = bytes ^ splat_int(static_cast<int>(code_offset(T) * 0x01010101U));
      } else {
        codes[i] = bytes & splat_int(0x0F0F0F0F);
        codes[4 + i] = hn::ShiftRight<4>(bytes) & splat_int(0x0F0F0F0F);
      }
    }
  }
}

using Codes = IntVec[kKeyVectors][kBlockWords];

/// Adds the products of the `Word`th four channels, and of all later ones.
template <int Lowest, int Word = 0>
HWY_INLINE void add_words(const Codes& codes, const std::byte* query,
                          IntVec (&sums)[kKeyVectors][kDigits]) {
  FOVEAL_UNROLL
  for (int64_t i = Lowest; i < kDigits; ++i) {
    const IntVec digits = ByteStep::digits<Word>(query + i * kBlockChannels);
    FOVEAL_UNROLL
    for (int v = 0; v < kKeyVectors; ++v) {
      sums[v][i] = ByteStep::multiply_add<Word>(codes[v][Word], digits, sums[v][i]);
    }
  }
  if constexpr (Word + 1 < kBlockWords) add_words<Lowest, Word + 1>(codes, query, sums);
}

/// Adds a `QueryBlock`'s dot product with each key's block to its score.
template <int Lowest>
HWY_INLINE void add_block(const Codes& codes, const uint16_t* scales, const float* block,
                          float* scores) {
  const auto* query = reinterpret_cast<const std::byte*>(block);
  IntVec sums[kKeyVectors][kDigits];
  FOVEAL_UNROLL
  for (int i = Lowest; i < kDigits; ++i) {
    const IntVec correction =
        splat_int(load<int32_t>(query + offsetof(QueryBlock, corrections) + i * sizeof(int32_t)));
    for (auto& digit_sums : sums) digit_sums[i] = correction;
  }
  add_words<Lowest>(codes, query, sums);
  const Vec unit = splat(load<float>(query + offsetof(QueryBlock, units) + Lowest * sizeof(float)));
  FOVEAL_UNROLL
  for (int v = 0; v < kKeyVectors; ++v, scores += kLanes, scales += kLanes) {
    // Two digits' sums fit 32 bits.
    Vec dots = hn::ConvertTo(Floats(), hn::ShiftLeft<8>(sums[v][Lowest + 1]) + sums[v][Lowest]);
    if (Lowest == 0) dots = hn::MulAdd(hn::ConvertTo(Floats(), sums[v][2]), splat(0x1p16F), dots);
    const Vec scale = widen<DType::f16>(reinterpret_cast<const std::byte*>(scales));
    put(scores, hn::MulAdd(dots * unit, scale, get(scores)));
  }
}

/// Into the level 1 cache. It is for what follows the rows in use, which is usually the next head.
template <int Keys>
HWY_INLINE void fetch_near(const std::byte* const* tokens, int64_t at) {
  FOVEAL_UNROLL
  for (int j = 0; j < Keys; ++j) prefetch_line_near(tokens[j] + at);
}

/// Into `scores[row][key]`, for any number of rows, with the top `Digits` digits.
template <DType T, int Digits>
void dot_integers(const Stream& stream, Matrix queries, int rows, float* scores) {
  const Stream keys = stream;
  for (int64_t r = 0; r < rows; ++r) clear_vectors(scores + r * kScoreStride, kIntegerKeys);
  const int64_t bytes = offset_of<T>(keys.channels);
  const int64_t end = keys.offset + bytes;
  int64_t fetched = keys.offset;
  for (int64_t at = keys.offset; at < end; at += kBlockBytes<T>, queries.data += kBlockChannels) {
    Codes codes;
    uint16_t scales[kIntegerKeys];
    FOVEAL_UNROLL
    for (int v = 0, j = 0; v < kKeyVectors; ++v, j += kLanes) {
      get_codes<T>(opaque(keys.tokens) + j, at, codes[v], scales + j);
    }
    // Spread among the rows, the prefetches do not stall the core.
    const bool fetches = fetched < at + kBlockBytes<T>;
    for (int r = 0, j = fetches ? 0 : kIntegerKeys; r < rows; ++r) {
      for (; j * rows < (r + 1) * kIntegerKeys; j += kStreamKeys) {
        fetch_near<kStreamKeys>(keys.tokens + j, fetched + bytes);
        fetch_share<T, kStreamKeys>(keys.ahead + j, nullptr, fetched, 0, 0, 1);
      }
      add_block<kDigits - Digits>(codes, scales, queries[r], scores + int64_t{r} * kScoreStride);
    }
    if (fetches) fetched += kCacheLine;
  }
}
#endif

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
