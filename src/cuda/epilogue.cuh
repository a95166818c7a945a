// Where a warp's rows go when their tile ends: to the output, or to a partial result.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/tiles.cuh"
#include "cuda/weight.cuh"

namespace foveal::cuda {

FOVEAL_DEVICE Weight& partial_weight(const Partials& partials, int64_t index) {
  return reinterpret_cast<Weight*>(partials.weights)[index];
}

/// Calls `visit(n, pair)` on the lane's pairs of channels in a partial row.
template <int Channels, class Visit>
FOVEAL_DEVICE void for_each_partial_pair(const Partials& partials, int64_t index, Visit visit) {
  float* channels = partials.outputs + index * partials.stride + first_column();
  FOVEAL_UNROLL
  for (int n = 0; n < Fragment<Channels>::kPerRow; n += 2) {
    if (column_step(n) < partials.stride) {
      visit(n, *reinterpret_cast<float2*>(channels + column_step(n)));
    }
  }
}

template <int Channels>
FOVEAL_DEVICE void store_partial(const Fragment<Channels>& output, int row, Weight weight,
                                 const Partials& partials, int64_t index) {
  for_each_partial_pair<Channels>(partials, index, [&](int n, float2& pair) {
    pair = {output(row, n), output(row, n + 1)};
  });
  if (first_column() == 0) partial_weight(partials, index) = weight;
}

/// Joins a stored partial row, which covers earlier keys, into the row in registers.
template <int Channels>
FOVEAL_DEVICE void join_partial(Fragment<Channels>& output, int row, Weight& weight,
                                const Partials& partials, int64_t index) {
  const Join join(partial_weight(partials, index), weight);
  weight = join.weight;
  for_each_partial_pair<Channels>(partials, index, [&](int n, const float2& pair) {
    output(row, n) = join(pair.x, output(row, n));
    output(row, n + 1) = join(pair.y, output(row, n + 1));
  });
}

/// Writes a row of 16-bit elements, 16 bytes a lane. Rows are 16-byte aligned and `channels` is a
/// multiple of 8. All lanes take part; those with nothing to write pass no channels.
template <class T, int Channels>
FOVEAL_DEVICE void store_row(const Fragment<Channels>& output, int row, float factor, std::byte* to,
                             int channels) {
  const int lane_channel = first_column() * 4;
  FOVEAL_UNROLL
  for (int first = 0; first < Channels; first += 32) {
    uint32_t pairs[4] = {};
    FOVEAL_UNROLL
    for (int i = 0; i < 4 && first + i * 8 < Channels; ++i) {
      const int n = first / 4 + i * 2;
      pairs[i] = pack<T>(output(row, n) * factor, output(row, n + 1) * factor);
    }
    quad_transpose(pairs);
    if (first + lane_channel < channels) {
      store(to + (first + lane_channel) * sizeof(T), uint4{pairs[0], pairs[1], pairs[2], pairs[3]});
    }
  }
}

/// Writes a row of f32 that is 8-byte aligned and has an even number of channels.
template <int Channels>
FOVEAL_DEVICE void store_f32_row(const Fragment<Channels>& output, int row, float factor,
                                 std::byte* to, int channels) {
  FOVEAL_UNROLL
  for (int n = 0; n < Fragment<Channels>::kPerRow; n += 2) {
    const int channel = first_column() + column_step(n);
    if (channel < channels) {
      store(to + channel * sizeof(float),
            float2{output(row, n) * factor, output(row, n + 1) * factor});
    }
  }
}

/// Writes a row of any type and layout. Passing it through local memory keeps the code short.
template <int Channels>
FOVEAL_DEVICE void store_any_row(const Fragment<Channels>& output, int row, float factor,
                                 const Rows& out, std::byte* to, int channels) {
  float values[Fragment<Channels>::kPerRow];
  FOVEAL_UNROLL
  for (int n = 0; n < Fragment<Channels>::kPerRow; ++n) values[n] = output(row, n);
#pragma unroll 1
  for (int n = 0; first_column() + column_step(n) < channels; ++n) {
    store_number(to + (first_column() + column_step(n)) * out.channel_stride, out.dtype,
                 values[n] * factor);
  }
}

/// Joins and stores what a split or batch-invariant tile has in partial rows.
template <int Channels>
FOVEAL_DEVICE void exchange_partials(Fragment<Channels>& output, Weight (&weights)[2],
                                     const Problem& p, const Schedule& schedule, const Tile& tile,
                                     const Row (&rows)[2], int first_row) {
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    const int64_t carry = carry_index(schedule, first_row + row_in_warp(row));
    if (tile.continues && rows[row].exists) {
      join_partial(output, row, weights[row], schedule.partials, carry);
    }
    __syncwarp();
    if (tile.is_partial() && rows[row].exists) {
      store_partial(output, row, weights[row], schedule.partials,
                    tile.pauses ? carry : partial_index(p, tile, rows[row]));
    }
  }
}

/// Ends a tile for the warp whose rows start at `first_row` of the tile. `is_aligned` says that the
/// output is of type `T` and as `store_row` or `store_f32_row` needs it.
template <class T, int Channels>
FOVEAL_DEVICE void finish_rows(Fragment<Channels>& output, const Weight (&totals)[2],
                               const Problem& p, const Schedule& schedule, const Tile& tile,
                               int first_row, bool is_aligned = true) {
  const Row rows[2] = {row_of(schedule.tiling, tile, first_row + row_in_warp(0)),
                       row_of(schedule.tiling, tile, first_row + row_in_warp(1))};
  if (!__any_sync(kWholeWarp, rows[0].exists)) return;
  Weight weights[2] = {totals[0], totals[1]};
  if (__any_sync(kWholeWarp, tile.continues || tile.is_partial())) [[unlikely]] {
    exchange_partials(output, weights, p, schedule, tile, rows, first_row);
    if (__any_sync(kWholeWarp, tile.is_partial())) return;
  }

  const Normalizer normalizers[2] = {{p, rows[0].head, weights[0]}, {p, rows[1].head, weights[1]}};
  const Slot slots[2] = {query_slot(p, tile.sequence, rows[0].query),
                         query_slot(p, tile.sequence, rows[1].query)};
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    std::byte* to = p.out.row(slots[row], rows[row].head);
    const int channels = rows[row].exists ? p.dv : 0;
    if (!is_aligned) {
      store_any_row(output, row, normalizers[row].factor, p.out, to, channels);
    } else if constexpr (std::is_same_v<T, float>) {
      store_f32_row(output, row, normalizers[row].factor, to, channels);
    } else {
      store_row<T>(output, row, normalizers[row].factor, to, channels);
    }
  }
  if (!p.lse) return;
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    if (rows[row].exists && first_column() == 0) {
      store(p.lse.at(slots[row].outer, slots[row].token, rows[row].head), normalizers[row].lse);
    }
  }
}

}  // namespace foveal::cuda
