// Fills a buffer a row at a time: for keys named by `indices`, and for pages too small for TMA.
#pragma once

#include "cuda/sm90/wide/loaders.cuh"

namespace foveal::cuda::sm90::wide {

/// The row of keys or values at a place in the tile, or null if no row of the tile may see it.
FOVEAL_DEVICE const std::byte* row_at(const WideArguments& args, const Load& load, int place) {
  const Problem& p = args.source;
  const Tile& tile = load.tile;
  if (!tile.keys.contains(place)) return nullptr;
  Sequence s = tile.sequence;
  int key = place;
  if (p.indices) {
    const int query = args.schedule.tiling.first_query(tile.first_slab);
    const Slot slot = query_slot(p, s, query);
    key = p.indices.integer(slot.outer, slot.token, place);
    s = sequence_of(p, s.index);
    s.first_query = tile.sequence.first_query;
    if (!visible_keys(p, s, query).contains(key)) return nullptr;
  }
  return (load.is_values ? p.v : p.k).row(key_slot(p, s, key), tile.kv_head);
}

/// Copies `Pieces` 16-byte pieces of each of 32 rows, whose addresses the lanes hold. What is
/// missing becomes zeros.
template <int Pieces>
FOVEAL_DEVICE void copy_pieces(Block& to, int first_row, int first_channel,
                               const std::byte* own_row, int channels) {
  const int channel = first_channel + lane_index() % Pieces * 8;
#pragma unroll 8
  for (int step = 0; step < Pieces; ++step) {
    const int row = step * (kWarpSize / Pieces) + (Pieces == kWarpSize ? 0 : lane_index() / Pieces);
    const uint64_t from = __shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(own_row), row);
    copy_piece(to.piece_address(first_row + row, channel), from + channel * 2,
               from != 0 && channel < channels);
  }
}

FOVEAL_DEVICE void gather_block(const WideArguments& args, Storage& shared, const Load& load) {
  const int channels = load.is_values ? args.source.dv : args.source.d;
  const std::byte* rows[2] = {row_at(args, load, load.first_key + lane_index()),
                              row_at(args, load, load.first_key + kWarpSize + lane_index())};
  for (const std::byte* row : rows) {
    for (int channel = 0; row != nullptr && channel < channels; channel += kPanelChannels) {
      prefetch_to_l2(row + channel * 2);
    }
  }
  const uint2 listed{__ballot_sync(kWholeWarp, rows[0] != nullptr),
                     __ballot_sync(kWholeWarp, rows[1] != nullptr)};

  Block& block = shared.buffers[load.at.stage];
#pragma unroll 1
  for (int half = 0; half < kHalves; ++half) {
    shared.halves[half].await_empty(load.at);
    FOVEAL_UNROLL
    for (int i = 0; i < 2; ++i) {
      copy_pieces<32>(block, i * kWarpSize, half * kHalfChannels, rows[i], channels);
      if (half == 1 && channels > kMaxDv)
        copy_pieces<8>(block, i * kWarpSize, kMaxDv, rows[i], channels);
    }
    commit_pieces();
  }

  const auto announce = [&](int half) {
    fence_async_proxy();
    __syncwarp();
    if (elected()) shared.halves[half].full[load.at.stage].arrive();
  };
  shared.listed[load.at.stage] = listed;
  await_pieces<1>();
  announce(0);
  await_pieces<0>();
  announce(1);
}

}  // namespace foveal::cuda::sm90::wide
