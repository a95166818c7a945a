// A task's rows and a tile's columns, as f32 matrices.
#pragma once

#include <optional>

#include "cpu/kernels/formats.hpp"
#include "cpu/kernels/key_tile.hpp"
#include "cpu/kernels/prefetch.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// How many rows ahead a copy fetches.
inline constexpr int kRowsAhead = 8;

/// Adds `factor` times one head of a part of `qkv_bias` to whole vectors of channels.
HWY_NOINLINE inline void add_projection_bias(const View<2>& bias, int head, int channels,
                                             float factor, float* to) {
  RowOfFloats terms;
  clear_vectors(terms + ((channels - 1) & -kLanes), kLanes);
  read_numbers(bias.at(head, 0), bias.dtype, bias.strides[1], channels, terms);
  for (int c = 0; c < channels; c += kLanes) {
    put(to + c, hn::MulAdd(get(terms + c), splat(factor), get(to + c)));
  }
}

HWY_INLINE void read_query(const Problem& p, Slot slot, int head, float* to) {
  read_row(p.q, slot, head, p.d, to);
  if (p.qkv_bias.q) add_projection_bias(p.qkv_bias.q, head, p.d, 1, to);
}

/// O += sum(P) * bias, where `total` is sum(P): the values' bias is the same for every key.
HWY_INLINE void add_value_bias(const Problem& p, const Row& row, float total, float* out) {
  if (p.qkv_bias.v && total != 0) {
    add_projection_bias(p.qkv_bias.v, row.head / p.group(), p.dv, total, out);
  }
}

HWY_NOINLINE inline float key_term_of(const Problem& p, const Sequence& s, const Row& row) {
  RowOfFloats q;
  RowOfFloats bias;
  read_query(p, query_slot(p, s, row.query), row.head, q);
  clear_vectors(bias, p.d);
  add_projection_bias(p.qkv_bias.k, row.head / p.group(), p.d, 1, bias);
  Vec dot = zero();
  for (int c = 0; c < p.d; c += kLanes) dot = hn::MulAdd(get(q + c), get(bias + c), dot);
  return p.scale * sum_of(dot);
}

/// Lists the task's rows by key head, then query. Returns the keys or entries that it must visit.
inline KeyRange list_rows(const Problem& p, const Task& task, Row* rows) {
  const int64_t per_head = task.rows_per_head();
  const int group = p.group();
  KeyRange keys;
  for (int i = 0; i < task.queries.count; ++i) {
    const int query = task.queries.first + i;
    const KeyRange visible = visible_keys(p, task.sequence, query);
    keys = hull(keys, visible);
    for (int m = 0; m < task.members.count; ++m) {
      Row* to = rows + int64_t{i} * task.members.count + m;
      const int head = task.kv_heads.first * group + task.members.first + m;
      for (int h = 0; h < task.kv_heads.count; ++h) {
        to[h * per_head] = {query, head + h * group, visible};
      }
    }
  }
  if (p.feels_key_bias()) {
    for (Row& row : std::span(rows, task.rows())) row.key_term = key_term_of(p, task.sequence, row);
  }
  return p.indices && !keys.empty() ? KeyRange{0, p.index_count} : keys;
}

/// `array` is q or out.
HWY_INLINE std::byte* row_of(const Rows& array, const Problem& p, const Task& task,
                             const Row& row) {
  return array.row(query_slot(p, task.sequence, row.query), row.head);
}

/// The bytes from each of a key head's rows of q or out to the next, if they are all the same.
HWY_INLINE std::optional<int64_t> row_stride(const Rows& array, const Task& task) {
  if (task.members.count == 1) return array.token_stride;
  if (task.queries.count == 1) return array.head_stride;
  return {};
}

/// Calls `read(r, slot, head)` for the query of each row in `span`.
template <class Read>
HWY_INLINE void for_each_query(const Problem& p, const Task& task, const Row* rows, Span span,
                               Read read) {
  const int64_t bytes = int64_t{p.d} * stride_bytes(p.q.dtype);
  const int end = span.end();
  for (int r = span.first - kRowsAhead; r < end; ++r) {
    if (r + kRowsAhead < end && p.q.has_adjacent_channels()) {
      prefetch(row_of(p.q, p, task, rows[r + kRowsAhead]), bytes);
    }
    if (r >= span.first) read(r, query_slot(p, task.sequence, rows[r].query), rows[r].head);
  }
}

inline void read_queries(const Problem& p, const Task& task, const Scratch& scratch, Span span) {
  if (is_plain(p.q, p.d) && !p.qkv_bias.q) {
    const auto row_at = [&](int r) { return row_of(p.q, p, task, scratch.rows[span.first + r]); };
    return read_plain_rows(p.q.dtype, row_at, span.count, p.d, scratch.queries.from(span.first));
  }
  for_each_query(p, task, scratch.rows, span, [&](int r, Slot slot, int head) {
    read_query(p, slot, head, scratch.queries[r]);
  });
}

/// Rows `stride` bytes apart as a matrix, if they are f32 in whole, aligned vectors of channels.
HWY_INLINE std::optional<Matrix> in_place(const Rows& array, int channels, std::byte* first,
                                          int64_t stride) {
  const bool is_aligned = (reinterpret_cast<uintptr_t>(first) | stride) % sizeof(float) == 0;
  if (array.dtype != DType::f32 || array.channel_stride != sizeof(float) || !is_aligned ||
      channels % kLanes != 0) {
    return {};
  }
  return Matrix{reinterpret_cast<float*>(first), stride / int64_t{sizeof(float)}};
}

/// One head of a tile's keys or values.
struct Columns {
  const Rows& cache;
  int channels;
  const KeyTile& tile;
  int head;
  /// Whether each NaN and infinity is read as 0.
  bool clears_non_finite = false;

  [[nodiscard]] std::byte* row(int column) const { return cache.row(tile.slots[column], head); }

  /// The columns in `range` where they lie, if they can be used so.
  [[nodiscard]] std::optional<Matrix> view(KeyRange range) const {
    if (!tile.is_evenly_spaced || clears_non_finite) return {};
    return in_place(cache, channels, row(range.lo), cache.token_stride);
  }

  /// Whether the tile is stored as [channel][column].
  [[nodiscard]] bool is_transposed() const {
    return tile.is_evenly_spaced && has_adjacent_tokens(cache);
  }

  /// One channel of a transposed tile. The channels lie too far apart for the hardware's
  /// prefetcher.
  HWY_INLINE void read_channel(KeyRange range, int channel, float* to) const {
    const std::byte* first = row(range.lo);
    const int64_t bytes = range.size() * cache.token_stride;
    const int ahead = channel + kRowsAhead;
    prefetch(ahead < channels ? first + ahead * cache.channel_stride
                              : first + (ahead - channels) * cache.channel_stride + bytes,
             bytes);
    read_numbers(first + channel * cache.channel_stride, cache.dtype, cache.token_stride,
                 range.size(), to);
  }

  /// Reads whole vectors of a transposed tile's columns into rows, padded as `read_row` does.
  HWY_NOINLINE void read_from_channels(KeyRange range, Matrix to) const {
    alignas(kCacheLine) float numbers[kLanes * kScoreStride];
    const Matrix staged{numbers, kScoreStride};
    for (int first = 0; first < round_up(channels, kPairChannels); first += kLanes) {
      for (int i = 0; i < kLanes; ++i) {
        if (first + i < channels) {
          read_channel(range, first + i, staged[i]);
        } else {
          clear_vectors(staged[i], range.size());
        }
      }
      transpose(staged, range.size(), to.from(0, first));
    }
  }

  /// Reads the columns in `range` into consecutive rows of `to`.
  void read(KeyRange range, Matrix to) const {
    dequantize(range, to);
    if (!clears_non_finite) return;
    for (int r = 0; r < range.size(); ++r) clear_non_finite(to[r], channels);
  }

  void dequantize(KeyRange range, Matrix to) const {
    if (is_plain(cache, channels)) {
      const auto row_at = [cache = cache, slots = tile.slots + range.lo, head = head](int r) {
        return cache.row(slots[r], head);
      };
      return read_plain_rows(cache.dtype, row_at, range.size(), channels, to);
    }
    if (is_transposed() && range.size() >= kLanes) {
      const int whole = range.size() & -kLanes;
      read_from_channels({range.lo, range.lo + whole}, to);
      range.lo += whole;
      to = to.from(whole);
    }
    for (int j = range.lo; j < range.hi; ++j) {
      read_row(cache, tile.slots[j], head, channels, to[j - range.lo]);
    }
  }

  /// Writes [channel][column], in whole vectors of columns.
  void read_transposed(Matrix staged, Matrix to) const {
    const KeyRange vectors = whole_vectors(tile.filled);
    if (is_transposed()) {
      for (int c = 0; c < channels; ++c) {
        put(to[c] + vectors.lo, zero());
        put(to[c] + vectors.hi - kLanes, zero());
        read_channel(tile.filled, c, to[c] + tile.filled.lo);
      }
      return;
    }
    for (int j = vectors.lo; j < vectors.hi; j += kLanes) {
      const KeyRange range = overlap(tile.filled, {j, j + kLanes});
      const std::optional<Matrix> direct = range.size() == kLanes ? view(range) : std::nullopt;
      if (range.size() < kLanes) {
        for (int i = 0; i < kLanes; ++i) clear_vectors(staged[i], channels);
      }
      if (!direct) dequantize(range, staged.from(range.lo - j));
      transpose(direct.value_or(staged), channels, to.from(0, j));
    }
  }

  void enqueue(PrefetchQueue& queue) const {
    if (!cache.has_adjacent_channels()) return;
    const auto bytes = static_cast<int>(row_bytes(cache.dtype, channels));
    if (tile.is_evenly_spaced && !tile.filled.empty()) {
      return queue.add(row(tile.filled.lo), bytes, tile.filled.size(), cache.token_stride);
    }
    for (int j = tile.filled.lo; j < tile.filled.hi; ++j) queue.add(row(j), bytes);
  }
};

HWY_INLINE Columns keys_of(const Problem& p, const KeyTile& tile, int head) {
  return {tile.is_extra ? p.extra.k : p.k, p.d, tile, head};
}
HWY_INLINE Columns values_of(const Problem& p, const KeyTile& tile, int head) {
  return {tile.is_extra ? p.extra.v : p.v, p.dv, tile, head, tile.is_careful};
}

/// Queues prefetches of some rows of q or out.
inline void enqueue_rows(const Rows& array, int channels, const Problem& p, const Task& task,
                         std::span<const Row> rows, PrefetchQueue& queue) {
  if (!array.has_adjacent_channels()) return;
  const int bytes = channels * stride_bytes(array.dtype);
  const auto count = static_cast<int>(rows.size());
  const std::optional<int64_t> stride = row_stride(array, task);
  if (stride && count > 0 && rows.back().head / p.group() == rows[0].head / p.group()) {
    return queue.add(row_of(array, p, task, rows[0]), bytes, count, *stride);
  }
  for (const Row& row : rows) queue.add(row_of(array, p, task, row), bytes);
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
