// Decode: few rows against a tile, which is bound by memory bandwidth. The query heads of a GQA
// group share each read of a key. All heads of a few tokens are read before the next tokens, which
// is the order in which a cache usually holds them.
#pragma once

#include "cpu/kernels/attend.hpp"
#include "cpu/kernels/matmul.hpp"
#include "cpu/kernels/stream.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Cuts a tile's keys, or its values, into streams. The last is filled up with repeats.
class StreamReader {
 public:
  StreamReader(const Rows& cache, int channels, Matrix staged)
      : cache_(cache),
        channels_(channels),
        staged_(staged),
        halves_(is_blocked(cache.dtype) ? f16_values().data() : nullptr),
        can_read_in_place_(cache.has_adjacent_channels() && channels % kPairChannels == 0 &&
                           (!cache.scales || cache.channels_per_scale % kPairChannels == 0)) {
    for (int j = 0; j < kStreamKeys; ++j) staged_rows_[j] = reinterpret_cast<std::byte*>(staged[j]);
  }

  /// For the format in which the streams since `begin` come.
  [[nodiscard]] const StreamKernels& kernels() const {
    return stream_kernels(is_in_place() ? cache_.dtype : DType::f32);
  }

  void begin(const KeyTile& tile, const KeyTile& next, bool clears_non_finite) {
    clears_non_finite_ = clears_non_finite;
    const int count = round_up(tile.filled.size(), kStreamKeys);
    list_tokens(tile, count, tokens_);
    const bool has_long_tokens = std::abs(cache_.token_stride) >= kPageBytes / 4;
    const int prefetched = has_long_tokens ? kStreamKeys : std::max(count, kTileKeys);
    const std::byte* later[kMaxTileKeys];
    if (next.filled.empty()) {
      std::fill_n(later, prefetched, tokens_[0]);
    } else {
      list_tokens(next, prefetched, later);
    }
    // Memory is fastest when it is asked for several pages at once. Long tokens lie in different
    // pages anyway, and short ones are prefetched with a stride through the next tile.
    if (has_long_tokens) {
      std::copy(tokens_ + kStreamKeys, tokens_ + count, ahead_);
      std::copy_n(later, kStreamKeys, ahead_ + count - kStreamKeys);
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
    } else if (cache_.dtype == DType::fp8) {
      read_factors(tile, first, head);
    }
    return stream;
  }

 private:
  static constexpr int kPageBytes = 4096;

  /// Otherwise rows pass through `staged_`.
  [[nodiscard]] bool is_in_place() const { return can_read_in_place_ && !clears_non_finite_; }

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
      read_row(cache_, slot_of(tile, first + j), head, channels_, staged_[j]);
      if (clears_non_finite_) clear_non_finite(staged_[j], channels_);
    }
    stream.tokens = stream.ahead = staged_rows_;
    stream.offset = 0;
  }

  void read_factors(const KeyTile& tile, int first, int head) const {
    const int pairs = channels_ / kPairChannels;
    const int per_scale = cache_.scales ? cache_.channels_per_scale / kPairChannels : pairs;
    const bool is_shared = cache_.scales.strides[0] == 0 && cache_.scales.strides[1] == 0;
    const auto factor = [&](Slot slot, int block) HWY_ATTR {
      if (!cache_.scales) return kFp8OverF16;
      return kFp8OverF16 * load<float>(cache_.scales.at(slot.outer, slot.token, head, block));
    };
    for (int pair = 0, block = 0; pair < pairs; ++block) {
      float factors[kStreamKeys];
      if (is_shared) {
        std::fill_n(factors, kStreamKeys, factor({}, block));
      } else {
        for (int j = 0; j < kStreamKeys; ++j) factors[j] = factor(slot_of(tile, first + j), block);
      }
      for (int i = 0; i < per_scale; ++i, ++pair) {
        std::copy_n(factors, kStreamKeys, staged_.data + pair * kStreamKeys);
      }
    }
  }

  const Rows& cache_;
  int channels_;
  Matrix staged_;
  const float* halves_;
  bool can_read_in_place_;
  bool clears_non_finite_ = false;
  const std::byte* staged_rows_[kStreamKeys];
  const std::byte* tokens_[kMaxTileKeys];
  const std::byte* ahead_[kMaxTileKeys];
};

class DecodeEngine {
 public:
  DecodeEngine(const Job& job, const Task& task, const Scratch& scratch)
      : p_(*job.problem),
        task_(task),
        scratch_(scratch),
        keys_(job.problem->k, job.problem->d, scratch.staged),
        values_(job.problem->v, job.problem->dv, scratch.staged) {
    read_queries(*job.problem, task, scratch, {0, task.rows()});
  }

  void attend(const KeyTile& tile, const KeyTile& next, const Scorer& scorer,
              const OnlineSoftmax& softmax) {
    const Matrix scores = scratch_.scores;
    // S = Q K^T
    keys_of(p_, tile, 0).is_transposed() ? score_transposed(tile) : score(tile, next);

    const Panel panel = scorer.panel(tile, {0, task_.rows()});
    const int streamed = round_up(tile.filled.size(), kStreamKeys);
    const KeyRange scored = whole_vectors({tile.filled.lo, tile.filled.lo + streamed});
    // S = scale * S, with the options and -inf for hidden keys
    scorer.finish(tile, panel, scored, scores);
    // m = max(m, max(S)), P = exp(S - m), l += sum(P)
    softmax.update<ProbabilitiesInPlace>(panel.rows, scored, scores, scores);

    // O += P V
    values_of(p_, tile, 0).is_transposed() ? accumulate_transposed(tile) : accumulate(tile, next);
  }

 private:
  HWY_INLINE void score(const KeyTile& tile, const KeyTile& next) {
    const Matrix scores = scratch_.scores;
    keys_.begin(tile, next, false);
    const StreamKernel* dot = keys_.kernels().dot_keys;
    for_each_stream(keys_, tile, [&](const Stream& keys, int column, Span rows) {
      dot[rows.count - 1](keys, scratch_.queries.from(rows.first), scores[rows.first] + column);
    });
  }

  HWY_INLINE void accumulate(const KeyTile& tile, const KeyTile& next) {
    const Matrix scores = scratch_.scores;
    values_.begin(tile, next, tile.is_careful);
    const StreamKernel* add = values_.kernels().add_values;
    for_each_stream(values_, tile, [&](const Stream& values, int column, Span rows) {
      add[rows.count - 1](values, scratch_.chunk.outs.from(rows.first),
                          scores[rows.first] + column);
    });
  }

  // A cache that is stored as [channel][token] has no rows to stream, and takes prefill's products.
  HWY_NOINLINE void score_transposed(const KeyTile& tile) const {
    const KeyRange vectors = whole_vectors(tile.filled);
    const int per_head = task_.rows_per_head();
    for (int h = 0, first = 0; h < task_.kv_heads.count; ++h, first += per_head) {
      keys_of(p_, tile, task_.kv_heads.first + h)
          .read_transposed(scratch_.staged, scratch_.transposed_keys);
      multiply({.a = scratch_.queries.from(first),
                .b = scratch_.transposed_keys.from(0, vectors.lo),
                .c = scratch_.scores.from(first, vectors.lo),
                .depth = p_.d},
               per_head, vectors.size(), [](int /*work*/) {});
    }
  }

  HWY_NOINLINE void accumulate_transposed(const KeyTile& tile) const {
    const int per_head = task_.rows_per_head();
    for (int h = 0, first = 0; h < task_.kv_heads.count; ++h, first += per_head) {
      values_of(p_, tile, task_.kv_heads.first + h).read(tile.filled, scratch_.values);
      multiply({.a = scratch_.scores.from(first, tile.filled.lo),
                .b = scratch_.values,
                .c = scratch_.chunk.outs.from(first),
                .depth = tile.filled.size(),
                .accumulate = true},
               per_head, p_.dv, [](int /*work*/) {});
    }
  }

  template <class Use>
  HWY_INLINE void for_each_stream(StreamReader& reader, const KeyTile& tile, Use use) const {
    const int per_head = task_.rows_per_head();
    for (int first = 0; first < tile.filled.size(); first += kStreamKeys) {
      for (int h = 0; h < task_.kv_heads.count; ++h) {
        const Stream stream = reader.open(tile, first, task_.kv_heads.first + h);
        for (int r = 0; r < per_head; r += kStreamRows) {
          use(stream, tile.filled.lo + first,
              Span{h * per_head + r, std::min(kStreamRows, per_head - r)});
        }
      }
    }
  }

  const Problem& p_;
  const Task& task_;
  const Scratch& scratch_;
  StreamReader keys_;
  StreamReader values_;
};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
