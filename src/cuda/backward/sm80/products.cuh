// Tiles in shared memory, and a warp's products over them with mma.sync. f32 takes three TF32
// products, in short sums, since the tensor cores round each addition toward zero.
#pragma once

#include "cuda/backward/patch.cuh"
#include "cuda/sm80/operands.cuh"

namespace foveal::cuda::backward::sm80 {

using cuda::sm80::Matrix;

/// The padding spreads any 8 rows over all banks.
template <class T, int Tokens, int Channels>
struct alignas(16) PaddedTile {
  static constexpr int kRowBytes = Channels * sizeof(T);
  static constexpr int kPieces = kRowBytes / 16;

  std::byte rows[Tokens][kRowBytes + 16];

  FOVEAL_DEVICE Matrix matrix() const { return {rows[0], sizeof(rows[0])}; }

  /// The `index`th run of `Height` rows.
  template <int Height>
  FOVEAL_DEVICE const PaddedTile<T, Height, Channels>& part(int index) const {
    return reinterpret_cast<const PaddedTile<T, Height, Channels>*>(this)[index];
  }

  /// Starts to copy `tokens` rows of `channels`, or as many as fit. The rest become zeros.
  template <int Threads>
  FOVEAL_DEVICE void fetch(const std::byte* first, int64_t stride, int tokens, int channels) {
    constexpr int kRowsAtOnce = Threads / kPieces;
    const int row = threadIdx.x / kPieces;
    const int byte = threadIdx.x % kPieces * 16;
    const int end = byte < channels * static_cast<int>(sizeof(T)) ? tokens : 0;
    const std::byte* from = first + row * stride + byte;
    FOVEAL_UNROLL
    for (int n = 0; n < Tokens; n += kRowsAtOnce, from += kRowsAtOnce * stride) {
      cuda::sm80::copy_async<16>(shared_address(rows[row + n] + byte), from, row + n >= end);
    }
  }

  template <int Threads>
  FOVEAL_DEVICE void clear_non_finite() {
#pragma unroll 1
    for (int n = threadIdx.x; n < Tokens * Channels; n += Threads) {
      T& x = reinterpret_cast<T*>(rows[n / Channels])[n % Channels];
      if (!isfinite(static_cast<float>(x))) x = T{};
    }
  }
};

/// Starts to copy a chunk of channels of a step's rows of q and of the output's gradient.
template <int Threads, class T, int Tokens, int Channels>
FOVEAL_DEVICE void fetch_queries(PaddedTile<T, Tokens, Channels>& queries,
                                 PaddedTile<T, Tokens, Channels>& d_outs, const BackwardProblem& p,
                                 const Sequence& s, const Step& step, int chunk) {
  const Slot slot = query_slot(p, s, step.first_query);
  const int skipped = chunk * Channels;
  queries.template fetch<Threads>(p.q.row(slot, step.head) + skipped * sizeof(T), p.q.token_stride,
                                  s.queries - step.first_query, p.d - skipped);
  d_outs.template fetch<Threads>(p.d_out.row(slot, step.head) + skipped * sizeof(T),
                                 p.d_out.token_stride, s.queries - step.first_query,
                                 p.dv - skipped);
}

template <int Threads, class T, int Tokens, int Channels>
FOVEAL_DEVICE void fetch_keys(PaddedTile<T, Tokens, Channels>& keys,
                              PaddedTile<T, Tokens, Channels>& values, const Problem& p,
                              const Sequence& s, const Step& step, int chunk) {
  const Slot slot = unpaged_slot(p, s, step.first_key);
  const int head = step.head / p.group();
  const int skipped = chunk * Channels;
  keys.template fetch<Threads>(p.k.row(slot, head) + skipped * sizeof(T), p.k.token_stride,
                               s.keys - step.first_key, p.d - skipped);
  values.template fetch<Threads>(p.v.row(slot, head) + skipped * sizeof(T), p.v.token_stride,
                                 s.keys - step.first_key, p.dv - skipped);
}

/// Adds to `sums` what `add(fragment)` adds to zeros.
template <int Columns, class Add>
FOVEAL_DEVICE void add_short_sum(Fragment<Columns>& sums, Add add) {
  Fragment<Columns> own;
  own.clear();
  add(own);
  FOVEAL_UNROLL
  for (int i = 0; i < Columns / 2; ++i) sums.values[i] += own.values[i];
}

/// `dots += a b^T`, for the 16 rows of `a` from `first_row` on.
template <class T, int Rows, int Columns, int Channels>
FOVEAL_DEVICE void add_dots(Fragment<Columns>& dots, const PaddedTile<T, Rows, Channels>& a,
                            int first_row, const PaddedTile<T, Columns, Channels>& b) {
  FOVEAL_UNROLL
  for (int byte = 0; byte < a.kRowBytes; byte += 32) {
    uint32_t left[4];
    load_matrices(left, a.matrix().down_first(first_row, byte));
    Halves<4> halves;
    FOVEAL_UNROLL
    for (int i = 0; sizeof(T) == 4 && i < 4; ++i) halves.set<true>(i, left[i]);
    FOVEAL_UNROLL
    for (int column = 0; column < Columns; column += 16) {
      uint32_t right[4];
      load_matrices(right, b.matrix().across_first(column, byte));
      FOVEAL_UNROLL
      for (int i = 0; i < 4; i += 2) {
        Fragment<8>& sums = dots.template part<8>(column / 8 + i / 2);
        if constexpr (sizeof(T) == 4) {
          add_short_sum(sums, [&](Fragment<8>& own) {
            add_split_product(own.values, halves, right[i], right[i + 1]);
          });
        } else {
          multiply_add<T>(sums.values, left, right[i], right[i + 1]);
        }
      }
    }
  }
}

/// 16 rows of P or dS as the left operand of a product.
template <class T, int Columns>
struct Weights : Operand<T, Columns> {
  using Operand<T, Columns>::pairs;

  template <int Rows>
  FOVEAL_DEVICE void write(PaddedTile<T, Rows, Columns>& to, int first_row) const {
    std::byte* first = to.rows[first_row + row_in_warp(0)] + first_column() * sizeof(T);
    FOVEAL_UNROLL
    for (int i = 0; i < Columns / 4; ++i) {
      store(first + i % 2 * 8 * sizeof(to.rows[0]) + i / 2 * 16, pairs[i]);
    }
  }
  /// Its rows are the columns of `from` from `first_row` on.
  template <int Rows>
  FOVEAL_DEVICE void read_transposed(const PaddedTile<T, Columns, Rows>& from, int first_row) {
    FOVEAL_UNROLL
    for (int column = 0; column < Columns; column += 16) {
      load_transposed(&pairs[column / 4], from.matrix().across_first(column, first_row * 2));
    }
  }
  /// `sums += this * rows`, for their channels from `first_channel` on.
  template <int Width, int Channels>
  FOVEAL_DEVICE void add_weighted(Fragment<Width>& sums,
                                  const PaddedTile<T, Columns, Channels>& rows,
                                  int first_channel = 0) const {
    FOVEAL_UNROLL
    for (int row = 0; row < Columns; row += 16) {
      FOVEAL_UNROLL
      for (int channel = 0; channel < Width; channel += 16) {
        uint32_t right[4];
        load_transposed(right, rows.matrix().down_first(row, (first_channel + channel) * 2));
        multiply_add<T>(&sums.values[channel / 2], &pairs[row / 4], right[0], right[1]);
        multiply_add<T>(&sums.values[channel / 2 + 4], &pairs[row / 4], right[2], right[3]);
      }
    }
  }
};

template <int Columns>
struct Weights<float, Columns> {
  Fragment<Columns> weights;

  FOVEAL_DEVICE void assign(const Fragment<Columns>& from) { weights = from; }

  template <int Rows>
  FOVEAL_DEVICE void write(PaddedTile<float, Rows, Columns>& to, int first_row) {
    weights.for_each([&](int row, int n, float x) {
      store(to.rows[first_row + row_in_warp(row)] + (first_column() + column_step(n)) * 4, x);
    });
  }
  template <int Rows>
  FOVEAL_DEVICE void read_transposed(const PaddedTile<float, Columns, Rows>& from, int first_row) {
    weights.for_each([&](int row, int n, float& x) {
      x = load<float>(from.rows[first_column() + column_step(n)] +
                      (first_row + row_in_warp(row)) * 4);
    });
  }
  /// The instruction wants a lane's two columns 4 apart. The rows are read in that order instead.
  template <int Width, int Channels>
  FOVEAL_DEVICE void add_weighted(Fragment<Width>& total,
                                  const PaddedTile<float, Columns, Channels>& rows,
                                  int first_channel = 0) const {
    add_short_sum(total, [&](Fragment<Width>& sums) {
      FOVEAL_UNROLL
      for (int n = 0; n < Fragment<Columns>::kPerRow; n += 2) {
        Halves<4> left;
        FOVEAL_UNROLL
        for (int i = 0; i < 4; ++i) left.set<true>(i, __float_as_uint(weights(i % 2, n + i / 2)));
        const std::byte* first =
            rows.rows[first_column() + column_step(n)] + (first_channel + row_in_warp(0)) * 4;
        FOVEAL_UNROLL
        for (int channel = 0; channel < Width; channel += 8) {
          add_split_product(&sums.values[channel / 2], left, load<uint32_t>(first + channel * 4),
                            load<uint32_t>(first + sizeof(rows.rows[0]) + channel * 4));
        }
      }
    });
  }
};

}  // namespace foveal::cuda::backward::sm80
