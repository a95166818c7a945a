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

/// Copies `Pieces` 16-byte pieces of each of 8 rows, whose addresses the lanes from `first_lane` on
/// hold. What is missing becomes zeros.
template <int Pieces>
FOVEAL_DEVICE void copy_eight_rows(Block& to, int first_row, const std::byte* own_row,
                                   int first_lane, int first_channel, int channels) {
  constexpr int kRowsPerStep = kWarpSize / Pieces;
  const int channel = first_channel + lane_index() % Pieces * 8;
  FOVEAL_UNROLL
  for (int step = 0; step < 8; step += kRowsPerStep) {
    const int row = step + (kRowsPerStep == 1 ? 0 : lane_index() / Pieces);
    const uint64_t from =
        __shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(own_row), first_lane + row);
    copy_piece(to.piece_address(row, channel) + first_row * kPanelRowBytes, from + channel * 2,
               from != 0 && channel < channels);
  }
}

/// One warp's share of a block. Nothing here waits for the copies.
FOVEAL_DEVICE void gather_rows(const WideArguments& args, Storage& shared, const Load& load,
                               int warp) {
  constexpr int kMostRows = round_up(ceil_div(kKeys, kLoadingWarps), 8);
  const int first_row = warp * kMostRows;
  const int rows = min(kKeys - first_row, kMostRows);
  const int channels = load.is_values ? args.source.dv : args.source.d;
  const std::byte* own_row =
      lane_index() < rows ? row_at(args, load, load.first_key + first_row + lane_index()) : nullptr;
  const uint32_t listed = __ballot_sync(kWholeWarp, own_row != nullptr);

  Block& block = shared.buffers[load.at.stage];
#pragma unroll 1
  for (int half = 0; half < kHalves; ++half) {
    shared.halves[half].await_empty(load.at);
#pragma unroll 1
    for (int row = 0; row < rows; row += 8) {
      copy_eight_rows<32>(block, first_row + row, own_row, row, half * kHalfChannels, channels);
      if (half == 1 && channels > kMaxDv)
        copy_eight_rows<8>(block, first_row + row, own_row, row, kMaxDv, channels);
    }
    auto* bits = reinterpret_cast<uint8_t*>(&shared.listed[load.at.stage]) + first_row / 8;
    if (half == 0 && lane_index() < rows / 8) bits[lane_index()] = listed >> lane_index() * 8;
    Barrier& landed = shared.halves[half].full[load.at.stage];
    landed.arrive_after_pieces();
    __syncwarp();
    if (elected()) landed.arrive();
  }
}

}  // namespace foveal::cuda::sm90::wide
