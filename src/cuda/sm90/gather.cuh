// Loads keys or values with cp.async, for pages so small that TMA would need an instruction for
// every few keys. A producer warp has few registers, and ptxas answers one too many by spilling in
// the consumers too.
#pragma once

#include "cuda/tma/coordinates.cuh"
#include "cuda/tma/shared_tile.cuh"

namespace foveal::cuda::sm90 {

/// The page of a lane's key, among the 32 from `first_key` on.
FOVEAL_DEVICE int page_of_lane(const TmaArguments& args, const Tile& tile, int first_key) {
  const int key = first_key + lane_index();
  if (!tile.keys.contains(key)) return kNowhere;
  return args.problem.page_table.integer(tile.sequence.index, args.page_size.quotient(key));
}

/// One warp starts to copy a block's rows of `bytes` bytes into the panels `First`, `First + Step`
/// and so on. Eight lanes copy a row, 128 bytes at a time, and keys that the tile does not need
/// become zeros. `page` is `page_of_lane` for `first_key`, and is left as that for `next_key`, so
/// each lookup has the time of 32 copies to land.
template <int First = 0, int Step = 1, int Keys, int Channels>
FOVEAL_DEVICE void gather_rows(SharedTile<Keys, Channels>& to, const Rows& rows, int bytes,
                               const TmaArguments& args, const Tile& tile, int first_key,
                               int next_key, int& page) {
  constexpr int kLanesPerRow = 8;
  constexpr int kRowsPerStep = kWarpSize / kLanesPerRow;
  constexpr uint32_t kMissing = ~0U;
  const int own_byte = lane_index() % kLanesPerRow * 16;
  const int own_row = lane_index() / kLanesPerRow;
  const auto own_column = reinterpret_cast<uint64_t>(rows.row({}, tile.kv_head)) + own_byte;
#pragma unroll 1
  for (int run = 0; run < Keys; run += kWarpSize) {
    // In pieces of 16 bytes a row's offset fits in one word, and so in one shuffle.
    const uint32_t token = args.page_size.remainder(first_key + run + lane_index());
    const uint32_t found = page >= 0 && page < rows.outer_count
                               ? page * static_cast<uint32_t>(rows.outer_stride >> 4) +
                                     token * static_cast<uint32_t>(rows.token_stride >> 4)
                               : kMissing;
    page =
        page_of_lane(args, tile, run + kWarpSize < Keys ? first_key + run + kWarpSize : next_key);
    // The swizzle repeats after two steps.
    const uint32_t places[2] = {to.piece_address(run + own_row, own_byte / 2),
                                to.piece_address(run + own_row + kRowsPerStep, own_byte / 2)};
    FOVEAL_UNROLL
    for (int step = 0; step < kWarpSize / kRowsPerStep; ++step) {
      if (Keys % kWarpSize != 0 && step * kRowsPerStep == Keys % kWarpSize &&
          run + kWarpSize > Keys)
        break;
      const uint32_t offset = __shfl_sync(kWholeWarp, found, step * kRowsPerStep + own_row);
      const uint32_t place = places[step % 2] + step / 2 * 8 * kPanelRowBytes;
      FOVEAL_UNROLL
      for (int panel = First, byte = 0; panel < to.kPanels; panel += Step, byte += kPanelRowBytes) {
        copy_piece(place + panel * to.kPanelBytes, own_column + uint64_t{offset} * 16 + byte,
                   offset != kMissing && own_byte + byte < bytes);
      }
    }
  }
}

}  // namespace foveal::cuda::sm90
