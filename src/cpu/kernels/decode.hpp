// The products for few rows, which memory bounds. Keys and values go from the cache straight into
// registers and are dequantized there, while the next head's are fetched.
#pragma once

#include "cpu/kernels/prefill.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

inline constexpr int kDecodeRows = 4;

/// One head of a tile's keys or values, by column.
struct Stream {
  DType dtype = DType::f32;
  int channels = 0;  ///< Whole pairs.
  const std::byte* rows[kMaxTileKeys];
  /// The rows to prefetch beside them.
  const std::byte* ahead[kMaxTileKeys];
};

/// Leaves in `dots[row][column]` a vector whose lanes add up to the dot product.
template <DType T, int Rows>
void dot_keys(const Stream& keys, KeyRange columns, Matrix queries, Matrix dots) {
  for (int j = columns.lo; j < columns.hi; j += 2) {
    const int pair[] = {j, std::min(j + 1, columns.hi - 1)};
    Vec sums[2][Rows];
    for (auto& sums_of_key : sums) {
      for (Vec& sum : sums_of_key) sum = zero();
    }
    for (int c = 0; c < keys.channels; c += kPairChannels) {
      for (int i = 0; i < 2; ++i) {
        prefetch(keys.ahead[pair[i]] + offset_of<T>(c), kPairChannels * stride_bytes(T));
        const auto [low, high] = get_pair<T>(keys.rows[pair[i]], c);
        for (int r = 0; r < Rows; ++r) {
          sums[i][r] = hn::MulAdd(low, get(queries[r] + c), sums[i][r]);
          sums[i][r] = hn::MulAdd(high, get(queries[r] + c + kLanes), sums[i][r]);
        }
      }
    }
    for (int i = 0; i < 2; ++i) {
      for (int r = 0; r < Rows; ++r) put(dots[r] + int64_t{pair[i]} * kLanes, sums[i][r]);
    }
  }
}

template <DType T, int Rows>
void add_values(const Stream& values, KeyRange columns, Matrix weights, Matrix outs) {
  for (int c = 0; c < values.channels; c += kPairChannels) {
    Pair sums[Rows];
    for (Pair& sum : sums) sum = {zero(), zero()};
    for (int j = columns.lo; j < columns.hi; ++j) {
      prefetch(values.ahead[j] + offset_of<T>(c), kPairChannels * stride_bytes(T));
      const auto [low, high] = get_pair<T>(values.rows[j], c);
      for (int r = 0; r < Rows; ++r) {
        const Vec weight = splat(weights[r][j]);
        sums[r] = {hn::MulAdd(weight, low, sums[r].low), hn::MulAdd(weight, high, sums[r].high)};
      }
    }
    for (int r = 0; r < Rows; ++r) {
      put(outs[r] + c, get(outs[r] + c) + sums[r].low);
      put(outs[r] + c + kLanes, get(outs[r] + c + kLanes) + sums[r].high);
    }
  }
}

/// The two products for one format and number of rows.
struct StreamKernels {
  using Kernel = void (*)(const Stream&, KeyRange, Matrix, Matrix);
  Kernel dot_keys;
  Kernel add_values;
};

template <DType T>
inline constexpr StreamKernels kStreamKernels[kDecodeRows] = {{dot_keys<T, 1>, add_values<T, 1>},
                                                              {dot_keys<T, 2>, add_values<T, 2>},
                                                              {dot_keys<T, 3>, add_values<T, 3>},
                                                              {dot_keys<T, 4>, add_values<T, 4>}};

inline const StreamKernels& stream_kernels(DType dtype, int rows) {
  using enum DType;
  if (dtype == f32) return kStreamKernels<f32>[rows - 1];
  if (dtype == f16) return kStreamKernels<f16>[rows - 1];
  if (dtype == bf16) return kStreamKernels<bf16>[rows - 1];
  return dtype == q8_0 ? kStreamKernels<q8_0>[rows - 1] : kStreamKernels<q4_0>[rows - 1];
}

class DecodeEngine {
 public:
  static constexpr int kRows = kDecodeRows;

  DecodeEngine(const Job& job, const Task& task, const Scratch& scratch)
      : p_(*job.problem),
        scratch_(scratch),
        dots_{scratch.dots, int64_t{job.schedule.tile_keys} * kLanes} {
    read_queries(p_, task, scratch);
  }

  void load(const KeyTile& tile, int head, const KeyTile& next, int next_head) {
    open(keys_, p_.k, p_.d, tile, head, next, next_head, scratch_.keys);
    open(values_, p_.v, p_.dv, tile, head, next, next_head, scratch_.values);
  }

  void score(Span rows, KeyRange columns) {
    stream_kernels(keys_.dtype, rows.count)
        .dot_keys(keys_, columns, scratch_.queries.from(rows.first), dots_);
    const KeyRange vectors = whole_vectors(columns);
    for (int r = 0; r < rows.count; ++r) {
      for (int64_t j = vectors.lo; j < vectors.hi; j += kLanes) {
        put(scratch_.scores[r] + j, sum_each(dots_[r] + j * kLanes));
      }
    }
  }

  void accumulate(Span rows, KeyRange columns) {
    stream_kernels(values_.dtype, rows.count)
        .add_values(values_, columns, scratch_.scores, scratch_.segment.outs.from(rows.first));
  }

 private:
  /// Rows that are not whole pairs of adjacent, self-contained channels pass through `staged`.
  static void open(Stream& stream, const Rows& cache, int channels, const KeyTile& tile, int head,
                   const KeyTile& next, int next_head, Matrix staged) {
    const bool in_place =
        cache.has_adjacent_channels() && channels % kPairChannels == 0 && cache.dtype != DType::fp8;
    stream.dtype = in_place ? cache.dtype : DType::f32;
    stream.channels = round_up(channels, kPairChannels);
    if (!in_place) {
      read_columns(cache, channels, tile, head, tile.filled, staged.from(tile.filled.lo));
    }
    for (int j = tile.filled.lo; j < tile.filled.hi; ++j) {
      stream.rows[j] =
          in_place ? cache.row(tile.slots[j], head) : reinterpret_cast<std::byte*>(staged[j]);
      stream.ahead[j] =
          next.filled.contains(j) ? cache.row(next.slots[j], next_head) : stream.rows[j];
    }
  }

  const Problem& p_;
  const Scratch& scratch_;
  Matrix dots_;
  Stream keys_;
  Stream values_;
};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
