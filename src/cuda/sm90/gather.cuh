// Loads keys or values with cp.async, for pages so small that TMA would need an instruction for
// every few keys. A producer warp has few registers, and ptxas answers one too many by spilling in
// the consumers too. It also runs by itself, so its time is its chain of dependent instructions.
#pragma once

#include "cuda/tma/coordinates.cuh"
#include "cuda/tma/shared_tile.cuh"

namespace foveal::cuda::sm90 {

/// One warp's copies of a tile's keys or values, in runs of 32 rows. Eight lanes copy a row, 128
/// bytes at a time, and those eight look up the rows of their eight steps.
template <int RunsAhead = 1>
class RowGatherer {
 public:
  RowGatherer() = default;
  FOVEAL_DEVICE RowGatherer(const TmaArguments& args, const Tile& tile, int first_key)
      : table_(args.problem.page_table.at(tile.sequence.index, 0)), keys_(tile.keys) {
    FOVEAL_UNROLL
    for (int run = 0; run < RunsAhead; ++run)
      pages_[run] = page_of(args, first_key + run * kWarpSize);
  }

  /// Starts to copy a block's rows of `bytes` bytes into the panels `First`, `First + Step` and so
  /// on. Keys that the tile does not need become zeros. The next block starts at `next_key`.
  /// `before()` runs once the first addresses are ready.
  template <int First = 0, int Step = 1, int Keys, int Channels, class Before>
  FOVEAL_DEVICE void copy(SharedTile<Keys, Channels>& to, const Rows& rows, int kv_head, int bytes,
                          const TmaArguments& args, int first_key, int next_key, Before before) {
    static_assert(RunsAhead == 1 || RunsAhead * kWarpSize == Keys);
    const uint32_t own_byte = lane() % kLanesPerRow * 16;
    auto own_column = reinterpret_cast<uint64_t>(rows.row({}, kv_head)) + own_byte;
    // The swizzle repeats after two steps.
    uint32_t places[2] = {to.piece_address(lane() / kLanesPerRow, own_byte / 2),
                          to.piece_address(lane() / kLanesPerRow + kRowsPerStep, own_byte / 2)};
    // Keeps the compiler from taking these sums apart, to hold or redo their terms.
    asm volatile("" : "+l"(own_column), "+r"(places[0]), "+r"(places[1]));
#pragma unroll RunsAhead
    for (int run = 0; run < Keys; run += kWarpSize) {
      int& page = pages_[run / kWarpSize % RunsAhead];
      // In pieces of 16 bytes a row's offset fits in one word, and so in one shuffle.
      const uint32_t token = args.page_size.remainder(own_key(first_key + run));
      const uint32_t found = static_cast<uint32_t>(page) < rows.outer_count
                                 ? page * static_cast<uint32_t>(rows.outer_stride >> 4) +
                                       token * static_cast<uint32_t>(rows.token_stride >> 4)
                                 : kMissing;
      const bool is_whole =
          __all_sync(kWholeWarp, found != kMissing) && bytes == to.kPanels / Step * kPanelRowBytes;
      if (run == 0) before();
      const int next_run = run + kWarpSize < Keys ? first_key + run + kWarpSize : next_key;
      page = page_of(args, RunsAhead > 1 ? next_key + run : next_run);

      const auto copy_step = [&](int step, uint32_t place, bool checks) {
        const uint32_t offset = __shfl_sync(kWholeWarp, found, step, kLanesPerRow);
        FOVEAL_UNROLL
        for (int panel = First, byte = 0; panel < to.kPanels;
             panel += Step, byte += kPanelRowBytes) {
          copy_piece(place + (run + step / 2 * 8) * kPanelRowBytes + panel * to.kPanelBytes,
                     own_column + uint64_t{offset} * 16 + byte,
                     !checks || (offset != kMissing && own_byte + byte < bytes));
        }
      };
      const auto copy_run = [&](bool checks) {
        FOVEAL_UNROLL
        for (int step = 0; step < kLanesPerRow; ++step) {
          if (Keys % kWarpSize != 0 && step * kRowsPerStep == Keys % kWarpSize &&
              run + kWarpSize > Keys)
            break;
          copy_step(step, places[step % 2], checks);
        }
      };
      // The checks are nearly half of the instructions.
      is_whole ? copy_run(false) : copy_run(true);
    }
  }

 private:
  static constexpr int kLanesPerRow = 8;
  static constexpr int kRowsPerStep = kWarpSize / kLanesPerRow;
  static constexpr uint32_t kMissing = ~0U;

  FOVEAL_DEVICE static uint32_t lane() { return threadIdx.x % kWarpSize; }
  FOVEAL_DEVICE static int own_key(int first_key) {
    return first_key +
           static_cast<int>(lane() % kLanesPerRow * kRowsPerStep + lane() / kLanesPerRow);
  }

  FOVEAL_DEVICE int page_of(const TmaArguments& args, int first_key) const {
    const int key = own_key(first_key);
    const std::byte* entry = table_ + static_cast<uint32_t>(args.page_size.quotient(key)) *
                                          args.problem.page_table.strides[1];
    // After a branch ptxas may move the result to another register, and so wait for it.
    int page = kNowhere;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1]; }"
                 : "+r"(page)
                 : "l"(entry), "r"(static_cast<int>((key >= keys_.lo) & (key < keys_.hi))));
    return page;
  }

  const std::byte* table_;
  KeyRange keys_;
  /// A lookup queues behind the copies before it, so it is made well ahead.
  int pages_[RunsAhead];
};

/// The barrier's phase ends once the warp's copies have landed. Their readers fence them for wgmma.
FOVEAL_DEVICE void announce_rows(Barrier& landed) {
  landed.expect_pieces();
  __syncwarp();
  if (elected()) landed.arrive();
}

}  // namespace foveal::cuda::sm90
