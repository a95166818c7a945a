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

/// Ends a tile for the warp whose rows start at `first_row` of the tile.
template <class T, int Channels>
FOVEAL_DEVICE void finish_rows(Fragment<Channels>& output, const Weight (&weights)[2],
                               const Problem& p, const Schedule& schedule, const Tile& tile,
                               int first_row) {
  const bool continues = uniform(tile.continues);
  const bool is_partial = uniform(tile.pauses || tile.first_partial >= 0);
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    const int row_in_tile = first_row + row_in_warp(row);
    const Row place = row_of(schedule.tiling, tile, row_in_tile);
    const int64_t carry = carry_index(schedule, row_in_tile);
    Weight weight = weights[row];
    if (continues) {
      if (place.exists) join_partial(output, row, weight, schedule.partials, carry);
      __syncwarp();
    }
    if (is_partial) {
      const int64_t index = tile.pauses ? carry : partial_index(p, tile, place);
      if (place.exists) store_partial(output, row, weight, schedule.partials, index);
      continue;
    }
    const Normalizer normalizer(p, place.head, weight);
    const Slot slot = query_slot(p, tile.sequence, place.query);
    store_row<T>(output, row, normalizer.factor, p.out.row(slot, place.head),
                 place.exists ? p.dv : 0);
    if (p.lse && place.exists && first_column() == 0) {
      store(p.lse.at(slot.outer, slot.token, place.head), normalizer.lse);
    }
  }
}

}  // namespace foveal::cuda
