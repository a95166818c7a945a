// The products for a few rows and a few keys. Keys and values go from the cache straight into
// registers, and are dequantized there.
#pragma once

#include "cpu/kernels/formats.hpp"
#include "cpu/kernels/matmul.hpp"
#include "cpu/kernels/prefetch.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

inline constexpr int kStreamRows = 4;
/// Keys read side by side. Tokens are often a multiple of 4 KiB apart, and then more would not fit
/// the ways of the level 1 cache.
inline constexpr int kStreamKeys = 8;

inline constexpr int kFp4FactorChannels = std::min(kNvfp4Channels, kPairChannels);

/// One head of `kStreamKeys` keys or values.
struct Stream {
  int channels = 0;  ///< Whole pairs.
  /// Of the head, within each of `tokens` and `ahead`.
  int64_t offset = 0;
  const std::byte* const* tokens = nullptr;
  /// The tokens to prefetch beside them.
  const std::byte* const* ahead = nullptr;
  /// For fp8: [channel / kPairChannels][key], each times `kFp8OverF16`.
  /// For nvfp4: [channel / kFp4FactorChannels][key], each halved.
  const float* factors = nullptr;
  /// For q8_0 and q4_0: `f16_values`. To look a scale up leaves the vector units to the products.
  const float* halves = nullptr;
};

/// Rows are read in steps of channels that share a scale.
template <DType T>
inline constexpr int kStepChannels = is_blocked(T) ? kBlockChannels : kPairChannels;
template <DType T>
inline constexpr int64_t kStepBytes = is_blocked(T)       ? kBlockBytes<T>
                                      : T == DType::nvfp4 ? kPairChannels / 2
                                                          : kPairChannels* stride_bytes(T);
template <DType T>
inline constexpr int kStepFactors = kStreamKeys*(T == DType::nvfp4
                                                     ? kPairChannels / kFp4FactorChannels
                                                     : 1);

/// The pair that starts `within` channels into a step.
template <DType T>
HWY_INLINE Pair stream_pair(const std::byte* step, int within, const float* factor,
                            const float* halves) {
  if constexpr (is_blocked(T)) {
    const Vec scale = splat(halves[load<uint16_t>(step)]);
    return {block_values<T>(step, within, scale), block_values<T>(step, within + kLanes, scale)};
  } else if constexpr (T == DType::fp8) {
    return widen_fp8_pair(step).times(splat(*factor));
  } else if constexpr (T == DType::nvfp4) {
    const auto [low, high] = widen_doubled_fp4(step);
    return {low * splat(factor[0]), high * splat(factor[kStepFactors<T> - kStreamKeys])};
  } else {
    return get_pair<T>(step, within);
  }
}

/// Where a row of fp8 has one scale, that goes to its scores or probabilities, which are far fewer
/// than its channels. The products then take the codes over `kFp8OverF16`.
HWY_INLINE Pair unscaled_fp8_pair(const std::byte* step, int /*within*/, const float* /*factor*/,
                                  const float* /*halves*/) {
  return widen_fp8_pair(step);
}

/// Prefetches one of `shares` equal parts of a step in `Keys` rows. Spread among the products, the
/// requests do not stall the core. f32 rows are consumed faster than even the level 2 cache
/// delivers them, so what follows each row, usually the next head, is also prefetched into level 1.
template <DType T, int Keys>
HWY_INLINE void fetch_share(const std::byte* const* ahead, const std::byte* const* rows, int64_t at,
                            int64_t row_bytes, int share, int shares) {
  constexpr int kLines = ceil_div<int>(kStepBytes<T>, kCacheLine);
  FOVEAL_UNROLL
  for (int i = 0; i < Keys * kLines; ++i) {
    if (i * shares / (Keys * kLines) != share) continue;
    const int64_t line = at + int64_t{i % kLines} * kCacheLine;
    prefetch_line(ahead[i / kLines] + line);
    if (T == DType::f32) prefetch_line_near(rows[i / kLines] + row_bytes + line);
  }
}

/// S = Q K^T, into `scores[row][key]`.
template <DType T, int Rows, auto ReadPair, class Step = FloatStep>
void dot_keys(const Stream& keys, Matrix queries, float* scores) {
  constexpr int kKeys = kRegisters >= 32 || Rows <= 2 ? 4 : 2;
  const int64_t bytes = offset_of<T>(keys.channels);
  HWY_UNROLL(1)
  for (int first = 0; first < kStreamKeys; first += kKeys) {
    const std::byte* rows[kKeys];
    const std::byte* ahead[kKeys];
    Vec sums[kStreamRows * kKeys];
    FOVEAL_UNROLL
    for (Vec& sum : sums) sum = zero();
    FOVEAL_UNROLL
    for (int j = 0; j < kKeys; ++j) {
      rows[j] = keys.tokens[first + j] + keys.offset;
      ahead[j] = keys.ahead[first + j] + keys.offset;
    }
    Matrix query = queries;
    const float* factors = keys.factors + first;
    for (int64_t at = 0; at < bytes; at += kStepBytes<T>, factors += kStepFactors<T>) {
      FOVEAL_UNROLL
      for (int within = 0; within < kStepChannels<T>; within += kPairChannels) {
        Vec key[2][kKeys];
        FOVEAL_UNROLL
        for (int j = 0; j < kKeys; ++j) {
          const auto [low, high] = ReadPair(rows[j] + at, within, factors + j, keys.halves);
          key[0][j] = low;
          key[1][j] = high;
        }
        FOVEAL_UNROLL
        for (int half = 0; half < 2; ++half, query.data += kLanes) {
          FOVEAL_UNROLL
          for (int r = 0; r < Rows; ++r) {
            fetch_share<T, kKeys>(ahead, rows, at, bytes, (within / kLanes + half) * Rows + r,
                                  kStepChannels<T> / kLanes * Rows);
            const Vec x = held(get(query[r]));
            FOVEAL_UNROLL
            for (int j = 0; j < kKeys; ++j) {
              Vec& sum = sums[r * kKeys + j];
              sum = Step::multiply_add(key[half][j], x, sum);
            }
          }
        }
      }
    }
    float dots[kStreamRows * kKeys];
    FOVEAL_UNROLL
    for (int i = 0; i < Rows * kKeys; i += 4) put_reduced<Sum>(dots + i, sums + i);
    FOVEAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      memcpy(scores + r * kScoreStride + first, dots + r * kKeys, kKeys * sizeof(float));
    }
  }
}

/// O += P V, with P in `probabilities[row][key]`.
template <DType T, int Rows, auto ReadPair>
void add_values(const Stream& stream, Matrix outs, float* probabilities) {
  const Stream values = stream;
  constexpr bool kStepsAreLines = kStepBytes<T> >= kCacheLine;
  const int64_t bytes = offset_of<T>(values.channels);
  const int64_t end = values.offset + bytes;
  const float* factors = values.factors;
  const std::byte* tokens[kStreamKeys];
  int64_t fetched = values.offset;
  std::copy_n(values.tokens, kStreamKeys, tokens);
  for (int64_t at = values.offset; at < end; at += kStepBytes<T>, factors += kStepFactors<T>) {
    if (!kStepsAreLines && at >= fetched) {
      fetch_share<T, kStreamKeys>(values.ahead, tokens, at, bytes, 0, 1);
      fetched = at + kCacheLine - kStepBytes<T> + 1;
    }
    FOVEAL_UNROLL
    for (int within = 0; within < kStepChannels<T>; within += kPairChannels) {
      Vec sums[2 * Rows];
      FOVEAL_UNROLL
      for (Vec& sum : sums) sum = zero();
      FOVEAL_UNROLL
      for (int j = 0; j < kStreamKeys; ++j) {
        const auto [low, high] = ReadPair(tokens[j] + at, within, factors + j, values.halves);
        FOVEAL_UNROLL
        for (int r = 0; r < Rows; ++r) {
          if (kStepsAreLines) fetch_share<T, 1>(values.ahead + j, tokens + j, at, bytes, r, Rows);
          const Vec p = splat(probabilities[r * kScoreStride + j]);
          sums[2 * r] = hn::MulAdd(p, low, sums[2 * r]);
          sums[2 * r + 1] = hn::MulAdd(p, high, sums[2 * r + 1]);
        }
      }
      FOVEAL_UNROLL
      for (int r = 0; r < Rows; ++r) {
        put(outs[r], get(outs[r]) + sums[2 * r]);
        put(outs[r] + kLanes, get(outs[r] + kLanes) + sums[2 * r + 1]);
      }
      outs.data += kPairChannels;
    }
  }
}

/// One of the two products for one format, by number of rows less 1.
using StreamKernel = void (*)(const Stream&, Matrix, float*);
struct StreamKernels {
  StreamKernel dot_keys[kStreamRows];
  StreamKernel add_values[kStreamRows];
};

template <DType T, auto Read = stream_pair<T>>
inline constexpr StreamKernels kStreamKernels{
    {dot_keys<T, 1, Read>, dot_keys<T, 2, Read>, dot_keys<T, 3, Read>, dot_keys<T, 4, Read>},
    {add_values<T, 1, Read>, add_values<T, 2, Read>, add_values<T, 3, Read>,
     add_values<T, 4, Read>}};

inline const StreamKernels& stream_kernels(DType dtype) {
  using enum DType;
  if (dtype == f32) return kStreamKernels<f32>;
  if (dtype == f16) return kStreamKernels<f16>;
  if (dtype == bf16) return kStreamKernels<bf16>;
  if (dtype == fp8) return kStreamKernels<fp8>;
  if (dtype == nvfp4) return kStreamKernels<nvfp4>;
  return dtype == q8_0 ? kStreamKernels<q8_0> : kStreamKernels<q4_0>;
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
