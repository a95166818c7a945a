#pragma once

#include "cpu/kernels/rows.hpp"
#include "cpu/kernels/stream.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Whether rows are whole pairs of adjacent fp8 codes, with at most one scale each.
inline bool has_fp8_row_scales(const Rows& cache, int channels) {
  return cache.dtype == DType::fp8 && cache.has_adjacent_channels() &&
         channels % kPairChannels == 0 && (!cache.scales || cache.channels_per_scale >= channels);
}

/// Whether all tokens have the same scales.
inline bool has_shared_scales(const Rows& cache) {
  return cache.scales.strides[0] == 0 && cache.scales.strides[1] == 0;
}

/// Cuts a tile's keys, or its values, into streams. The last is filled up with repeats.
class StreamReader {
 public:
  StreamReader(const Rows& cache, int channels, Matrix staged)
      : cache_(cache),
        channels_(channels),
        staged_(staged),
        halves_(is_blocked(cache.dtype) ? f16_values().data() : nullptr),
        leaves_scales_(has_fp8_row_scales(cache, channels)),
        can_read_in_place_(cache.has_adjacent_channels() && channels % kPairChannels == 0 &&
                           (!cache.scales || cache.dtype == DType::nvfp4 ||
                            cache.channels_per_scale % kPairChannels == 0)) {
    for (int j = 0; j < kStreamKeys; ++j) staged_rows_[j] = reinterpret_cast<std::byte*>(staged[j]);
  }

  /// For the format in which the streams since `begin` come.
  [[nodiscard]] const StreamKernels& kernels() const {
    if (!is_in_place()) return stream_kernels(DType::f32);
    return leaves_scales_ ? kStreamKernels<DType::fp8, unscaled_fp8_pair>
                          : stream_kernels(cache_.dtype);
  }

  /// Whether the streams lack their scales, which `apply_scales` then has to give.
  [[nodiscard]] bool leaves_scales() const { return leaves_scales_; }

  /// Multiplies some rows of scores or probabilities by the scales of one head, after `begin`.
  HWY_NOINLINE void apply_scales(const KeyTile& tile, int head, Matrix rows, int count,
                                 bool clears_non_finite) const {
    const KeyRange columns = whole_vectors(tile.filled);
    float scales[kMaxTileKeys];
    if (!cache_.scales || has_shared_scales(cache_)) {
      const float scale = cache_.scales ? load<float>(scales_of({}, head)) : 1;
      std::fill(scales + columns.lo, scales + columns.hi, scale);
    } else {
      clear_vectors(scales + columns.lo, columns.size());
      for (int j = tile.filled.lo; j < tile.filled.hi; ++j) {
        scales[j] = load<float>(scales_of(tile.slots[j], head));
      }
    }
    if (clears_non_finite) clear_non_finite(scales + columns.lo, columns.size());
    // Staged codes have their true size. The unit comes last, or a hidden key's scale could
    // overflow.
    const Vec unit = splat(is_in_place() ? kFp8OverF16 : 1);
    for (int j = columns.lo; j < columns.hi; j += kLanes) {
      const Vec scale = get(scales + j);
      for (int r = 0; r < count; ++r) put(rows[r] + j, get(rows[r] + j) * scale * unit);
    }
  }

  /// Only q8_0 and q4_0 come in streams of another `width`.
  void begin(const KeyTile& tile, const KeyTile& next, bool clears_non_finite,
             int width = kStreamKeys) {
    clears_non_finite_ = clears_non_finite;
    const int count = round_up(tile.filled.size(), width);
    list_tokens(tile, count, tokens_);
    const int distance = prefetch_distance(width);
    const int prefetched = distance > 0 ? distance : std::max(count, kTileKeys);
    const std::byte* later[kMaxTileKeys];
    if (next.filled.empty()) {
      std::fill_n(later, prefetched, tokens_[0]);
    } else {
      list_tokens(next, prefetched, later);
    }
    if (distance > 0) {
      const int within = std::max(count - distance, 0);
      std::copy_n(tokens_ + count - within, within, ahead_);
      std::copy_n(later, count - within, ahead_ + within);
    } else {
      for (int stream = 0; stream < count / kStreamKeys; ++stream) {
        for (int j = 0; j < kStreamKeys; ++j) {
          ahead_[stream * kStreamKeys + j] = later[j * (prefetched / kStreamKeys) + stream];
        }
      }
    }
  }

  /// The stream that starts `first` columns after the tile's first filled one.
  HWY_INLINE Stream open(const KeyTile& tile, int first, int head) {
    Stream stream{.channels = round_up(channels_, kPairChannels),
                  .offset = head * cache_.head_stride,
                  .tokens = tokens_ + first,
                  .ahead = ahead_ + first,
                  .factors = staged_.data,
                  .halves = halves_};
    if (!is_in_place()) {
      stage(stream, tile, first, head);
    } else if (cache_.dtype == DType::fp8 && !leaves_scales_) {
      read_factors(tile, first, head);
    } else if (cache_.dtype == DType::nvfp4) {
      read_fp4_factors(tile, first, head);
    }
    return stream;
  }

 private:
  static constexpr int kPageBytes = 4096;

  /// Otherwise rows pass through `staged_`.
  [[nodiscard]] bool is_in_place() const { return can_read_in_place_ && !clears_non_finite_; }

  /// In tokens, or 0 to prefetch with a stride through the next tile. Memory is fastest when it is
  /// asked for several pages at once, and long tokens lie in different pages anyway. Packed rows
  /// take so long for their size that it is better to start on them early.
  [[nodiscard]] int prefetch_distance(int width) const {
    constexpr int kShortTokensAhead = 32;
    const int64_t bytes = std::abs(cache_.token_stride);
    if (is_packed(cache_.dtype)) return bytes >= kPageBytes / 8 ? width : kShortTokensAhead;
    return bytes >= kPageBytes / 4 ? width : 0;
  }

  static Slot slot_of(const KeyTile& tile, int index) {
    return tile.slots[std::min(tile.filled.lo + index, tile.filled.hi - 1)];
  }

  /// Writes each token's address. In a task of one head this would take as long as the products
  /// without the shortcut for evenly spaced tokens.
  void list_tokens(const KeyTile& tile, int count, const std::byte** to) const {
    const int filled = std::min(tile.filled.size(), count);
    if (tile.is_evenly_spaced) {
      const std::byte* first = cache_.row(slot_of(tile, 0), 0);
      const int64_t stride = cache_.token_stride;
      for (int i = 0; i < filled; ++i) to[i] = first + i * stride;
    } else {
      for (int i = 0; i < filled; ++i) to[i] = cache_.row(slot_of(tile, i), 0);
    }
    std::fill(to + filled, to + count, to[filled - 1]);
  }

  void stage(Stream& stream, const KeyTile& tile, int first, int head) const {
    const int64_t bytes = cache_.has_adjacent_channels() ? row_bytes(cache_.dtype, channels_) : 1;
    for (int j = 0; j < kStreamKeys; ++j) {
      prefetch(stream.ahead[j] + stream.offset, bytes);
      if (leaves_scales_) {
        read_numbers(stream.tokens[j] + stream.offset, DType::fp8, 1, channels_, staged_[j]);
      } else {
        read_row(cache_, slot_of(tile, first + j), head, channels_, staged_[j]);
      }
      if (clears_non_finite_) clear_non_finite(staged_[j], channels_);
    }
    stream.tokens = stream.ahead = staged_rows_;
    stream.offset = 0;
  }

  [[nodiscard]] const std::byte* scales_of(Slot slot, int head) const {
    return cache_.scales.at(slot.outer, slot.token, head, 0);
  }

  HWY_NOINLINE void read_factors(const KeyTile& tile, int first, int head) const {
    const int pairs = channels_ / kPairChannels;
    const int per_scale = cache_.channels_per_scale / kPairChannels;
    const std::byte* scales[kStreamKeys];
    HWY_UNROLL(1)
    for (int j = 0; j < kStreamKeys; ++j) {
      scales[j] = opaque(scales_of(slot_of(tile, first + j), head));
    }
    for (int64_t pair = 0, at = 0; pair < pairs; at += cache_.scales.strides[3]) {
      float factors[kStreamKeys];
      for (int j = 0; j < kStreamKeys; ++j) factors[j] = kFp8OverF16 * load<float>(scales[j] + at);
      for (int i = 0; i < per_scale; ++i, ++pair) {
        std::copy_n(factors, kStreamKeys, staged_.data + pair * kStreamKeys);
      }
    }
  }

  HWY_NOINLINE void read_fp4_factors(const KeyTile& tile, int first, int head) const {
    constexpr int kCopies = kNvfp4Channels / kFp4FactorChannels;
    const int count = channels_ / kFp4FactorChannels;
    const int64_t stride = cache_.scales.strides[3];
    std::byte codes[kMaxHeadSize / kFp4FactorChannels * kStreamKeys];
    for (int j = 0; j < kStreamKeys; ++j) {
      const Slot slot = slot_of(tile, first + j);
      if (cache_.swizzled_columns == 0) {
        const std::byte* scales = cache_.scale_at(slot, head, 0);
        for (int i = 0; i < count; ++i)
          codes[i * kStreamKeys + j] = opaque(scales[i / kCopies * stride]);
      } else {
        for (int i = 0; i < count; ++i)
          codes[i * kStreamKeys + j] = *cache_.scale_at(slot, head, i / kCopies);
      }
    }
    const Vec divisor = splat(cache_.divisor());
    for (int i = 0; i < count * kStreamKeys; i += kLanes) {
      put(staged_.data + i, widen<DType::fp8>(codes + i) / divisor * splat(0.5F));
    }
  }

  const Rows& cache_;
  int channels_;
  Matrix staged_;
  const float* halves_;
  bool leaves_scales_;
  bool can_read_in_place_;
  bool clears_non_finite_ = false;
  const std::byte* staged_rows_[kStreamKeys];
  const std::byte* tokens_[kMaxTileKeys];
  const std::byte* ahead_[kMaxTileKeys];
};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
