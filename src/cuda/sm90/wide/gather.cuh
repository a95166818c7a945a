// Fills a buffer a row at a time: for listed keys, and for pages too small for TMA.
#pragma once

#include "cuda/sm90/wide/loaders.cuh"
#include "cuda/tma/gathered_rows.cuh"

namespace foveal::cuda::sm90::wide {

/// The rows of a block that one warp loads, and a lane's own among them.
struct RowShare {
  static constexpr int kMostRows = round_up(ceil_div(kKeys, kLoadingWarps), 8);
  int first;
  int count;

  FOVEAL_DEVICE explicit RowShare(int warp)
      : first(warp * kMostRows), count(min(kKeys - first, kMostRows)) {}

  template <class Use>
  FOVEAL_DEVICE void find_own(const WideArguments& args, const Load& load, Use use) const {
    if (lane_index() >= count) return;
    find_row<kKeys>(args.source, load.listing, load.tile, load.first_key + first + lane_index(),
                    load.is_values, args.schedule.fault_flag, use);
  }
  /// Tells the scorers which of the rows exist.
  FOVEAL_DEVICE void list(uint2& listed, bool own_exists) const {
    const uint32_t bits = __ballot_sync(kWholeWarp, own_exists);
    auto* bytes = reinterpret_cast<uint8_t*>(&listed) + first / 8;
    if (lane_index() < count / 8) bytes[lane_index()] = bits >> lane_index() * 8;
  }
};

/// Eight lanes copy a row, 128 bytes at a time. All addresses are ready before the buffer is free.
class RowCopier {
 public:
  static constexpr int kLanes = 8;

  /// Where a lane's pieces go in two steps, after which the swizzle repeats.
  struct Places {
    uint32_t by_step[2];
  };

  FOVEAL_DEVICE RowCopier(RowShare share, const std::byte* own_row)
      : first_row_(share.first + lane_index() / kLanes), steps_(share.count / kRowsPerStep) {
    FOVEAL_UNROLL
    for (int step = 0; step < kMostSteps; ++step) {
      const uint64_t from = __shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(own_row),
                                        step * kRowsPerStep + lane_index() / kLanes);
      from_[step] = from + lane_index() % kLanes * 16;
      exists_ |= (from != 0 ? 1U : 0U) << step;
    }
  }

  FOVEAL_DEVICE Places places(const Block& block, int channel) const {
    return {block.piece_address(first_row_, channel),
            block.piece_address(first_row_ + kRowsPerStep, channel)};
  }

  /// Copies `Count` runs of 128 bytes from `first_byte` on, to panels that are `PanelStep` apart.
  /// Rows that are missing become zeros, and so does what lies past `row_bytes`.
  template <int Count, int PanelStep = 1>
  FOVEAL_DEVICE void copy(Places to, int first_panel, int first_byte, int row_bytes) const {
    const int bytes_left = row_bytes - lane_index() % kLanes * 16;
    FOVEAL_UNROLL
    for (int step = 0; step < kMostSteps; ++step) {
      if (step >= kLeastSteps && step >= steps_) break;
      const int bytes = (exists_ >> step & 1) != 0 ? bytes_left : 0;
      const uint32_t row = to.by_step[step % 2] + step / 2 * 8 * kPanelRowBytes;
      FOVEAL_UNROLL
      for (int n = 0; n < Count; ++n) {
        const int byte = first_byte + n * kPanelRowBytes;
        copy_piece(row + (first_panel + n * PanelStep) * Block::kPanelBytes, from_[step] + byte,
                   byte < bytes);
      }
    }
  }

 private:
  static constexpr int kRowsPerStep = kWarpSize / kLanes;
  static constexpr int kMostSteps = RowShare::kMostRows / kRowsPerStep;
  static constexpr int kLeastSteps = kKeys / kRowsPerStep - (kLoadingWarps - 1) * kMostSteps;

  int first_row_;
  int steps_;
  uint32_t exists_ = 0;
  uint64_t from_[kMostSteps];
};

/// A half is full once all warps' copies have landed, and what they wrote themselves is there.
FOVEAL_DEVICE void announce(Storage& shared, int half, Cursor<kBuffers> at) {
  Barrier& landed = shared.halves[half].full[at.stage];
  landed.arrive_after_pieces();
  __syncwarp();
  if (elected()) landed.arrive();
}

/// One warp's share of a block. Nothing here waits for the copies.
FOVEAL_DEVICE void gather_rows(const WideArguments& args, Storage& shared, const Load& load,
                               int warp) {
  const RowShare share(warp);
  const int bytes = 2 * (load.is_values ? args.source.dv : args.source.d);
  const std::byte* own_row = nullptr;
  share.find_own(args, load,
                 [&](const Rows& rows, Slot slot) { own_row = rows.row(slot, load.tile.kv_head); });

  // Prefetching the rows to L2 here makes the kernel slower.
  const RowCopier copier(share, own_row);
  const auto to =
      copier.places(shared.buffers[load.at.stage], lane_index() % RowCopier::kLanes * 8);

  shared.halves[0].await_empty(load.at);
  copier.copy<kHalfPanels>(to, 0, 0, bytes);
  share.list(shared.listed[load.at.stage], own_row != nullptr);
  announce(shared, 0, load.at);
  shared.halves[1].await_empty(load.at);
  copier.copy<kHalfPanels>(to, kHalfPanels, 2 * kHalfChannels, bytes);
  if (bytes > 2 * kMaxDv) copier.copy<1>(to, kHalves * kHalfPanels, 2 * kMaxDv, bytes);
  announce(shared, 1, load.at);
}

}  // namespace foveal::cuda::sm90::wide
