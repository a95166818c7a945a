// Where a warp's rows go when their tile ends: to the output, or to a partial result.
#pragma once

#include "cuda/epilogue/recompute.cuh"
#include "cuda/ptx/fragment.cuh"
#include "cuda/schedule/tiles.cuh"
#include "cuda/softmax/row_stats.cuh"

namespace foveal::cuda {

FOVEAL_DEVICE RowStats& partial_stats(const Partials& partials, int64_t index) {
  return reinterpret_cast<RowStats*>(partials.stats)[index];
}

template <int Channels>
FOVEAL_DEVICE void store_partial(const Fragment<Channels>& output, int row, RowStats stats,
                                 const Partials& partials, int64_t index, int first_channel) {
  float* channels = partials.outputs + index * partials.stride + first_channel + first_column();
  FOVEAL_UNROLL
  for (int n = 0; n < Fragment<Channels>::kPerRow; n += 2) {
    if (first_channel + column_step(n) < partials.stride) {
      *reinterpret_cast<float2*>(channels + column_step(n)) = {output(row, n), output(row, n + 1)};
    }
  }
  if (first_channel + first_column() == 0) partial_stats(partials, index) = stats;
}

/// A warp's result over the earlier chunks of a job. Only that warp reads it back,
/// so it lies in the order of the registers.
class Carry {
 public:
  FOVEAL_DEVICE Carry(const Schedule& schedule, const Tile& tile, Share share)
      : partials_(schedule.partials),
        first_(partials_.capacity +
               (tile.worker * share.parts + share.part) * schedule.tiling.tile_rows() +
               share.first_row) {}

  template <int Channels>
  FOVEAL_DEVICE void keep(Fragment<Channels>& output, const RowStats (&stats)[2]) const {
    for_each(output, [](float* x, float4& kept) { kept = {x[0], x[1], x[2], x[3]}; });
    if (first_column() == 0) kept_stats(0) = stats[0];
    if (first_column() == 0) kept_stats(1) = stats[1];
  }

  template <int Channels>
  FOVEAL_DEVICE void join_into(Fragment<Channels>& output, RowStats (&stats)[2]) const {
    const Join joins[2] = {{kept_stats(0), stats[0]}, {kept_stats(1), stats[1]}};
    stats[0] = joins[0].stats;
    stats[1] = joins[1].stats;
    for_each(output, [&](float* x, float4 kept) {
      x[0] = joins[0](kept.x, x[0]);
      x[1] = joins[0](kept.y, x[1]);
      x[2] = joins[1](kept.z, x[2]);
      x[3] = joins[1](kept.w, x[3]);
    });
    __syncwarp();
  }

 private:
  FOVEAL_DEVICE RowStats& kept_stats(int row) const {
    return partial_stats(partials_, first_ + row_in_warp(row));
  }

  template <int Channels, class Visit>
  FOVEAL_DEVICE void for_each(Fragment<Channels>& output, Visit visit) const {
    auto* kept = reinterpret_cast<float4*>(partials_.outputs + first_ * partials_.stride);
    FOVEAL_UNROLL
    for (int i = 0; i < Channels / 8; ++i) {
      if (i * 8 < partials_.stride)
        visit(&output.values[i * 4], kept[i * kWarpSize + lane_index()]);
    }
  }

  const Partials& partials_;
  int64_t first_;
};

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

/// Ends a tile for one warp. Unless the result is
/// partial, `write(rows, factors)` has to store the lane's two rows, each times its factor.
template <int Channels, class Write>
FOVEAL_DEVICE void end_tile(Fragment<Channels>& output, const RowStats (&totals)[2],
                            const Problem& p, const Schedule& schedule, const Tile& tile,
                            Share share, Write write) {
  RowStats stats[2] = {totals[0], totals[1]};
  recompute_if_spoiled(output, stats, p, schedule, tile, share);
  // Found anew in each branch, since an output that leaves through TMA usually takes none of them.
  const auto place = [&](int row) {
    return row_of(schedule.tiling, tile, share.first_row + row_in_warp(row));
  };
  if (__any_sync(kWholeWarp, tile.continues | tile.is_partial())) {
    const Row rows[2] = {place(0), place(1)};
    if (!__any_sync(kWholeWarp, rows[0].exists)) return;
    const Carry carry(schedule, tile, share);
    if (uniform(tile.continues)) carry.join_into(output, stats);
    if (uniform(tile.pauses)) return carry.keep(output, stats);
    if (uniform(tile.is_partial())) {
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row) {
        const int64_t index = partial_index(p, tile, rows[row]);
        if (rows[row].exists)
          store_partial(output, row, stats[row], schedule.partials, index, share.part * Channels);
      }
      return;
    }
  }

  // O /= row sum
  Normalizer normalizers[2] = {Normalizer(stats[0]), Normalizer(stats[1])};
  if (p.sinks) {
    const float sinks[2] = {p.sinks.number(place(0).head), p.sinks.number(place(1).head)};
    normalizers[0] = Normalizer(stats[0], sinks[0]);
    normalizers[1] = Normalizer(stats[1], sinks[1]);
  }
  write({place(0), place(1)}, {normalizers[0].factor, normalizers[1].factor});
  if (!p.lse || share.part != 0) return;
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    const auto [query, head, exists] = place(row);
    const Slot slot = query_slot(p, tile.sequence, query);
    if (exists && first_column() == 0)
      store(p.lse.at(slot.outer, slot.token, head), normalizers[row].lse());
  }
}

/// Ends a tile with stores straight from the registers. `is_aligned` says that the output is of
/// type `T` and as `store_row` or `store_f32_row` needs it.
template <class T, int Channels>
FOVEAL_DEVICE void finish_rows(Fragment<Channels>& output, const RowStats (&totals)[2],
                               const Problem& p, const Schedule& schedule, const Tile& tile,
                               Share share, bool is_aligned = true) {
  const auto write = [&](const Row(&rows)[2], const float(&factors)[2]) {
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      std::byte* to = p.out.row(query_slot(p, tile.sequence, rows[row].query), rows[row].head) +
                      share.part * Channels * p.out.channel_stride;
      const int channels = rows[row].exists ? p.dv - share.part * Channels : 0;
      if (!is_aligned) {
        store_any_row(output, row, factors[row], p.out, to, channels);
      } else if constexpr (std::is_same_v<T, float>) {
        store_f32_row(output, row, factors[row], to, channels);
      } else {
        store_row<T>(output, row, factors[row], to, channels);
      }
    }
  };
  end_tile(output, totals, p, schedule, tile, share, write);
}

}  // namespace foveal::cuda
