// Fills a buffer a row at a time: for listed keys, and for pages too small for TMA.
#pragma once

#include "cuda/gathered_rows.cuh"
#include "cuda/sm90/wide/loaders.cuh"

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
    find_row<kKeys>(args.source, args.schedule.tiling, load.tile,
                    load.first_key + first + lane_index(), load.is_values, use);
  }
  /// Tells the scorers which of the rows exist.
  FOVEAL_DEVICE void list(uint2& listed, bool own_exists) const {
    const uint32_t bits = __ballot_sync(kWholeWarp, own_exists);
    auto* bytes = reinterpret_cast<uint8_t*>(&listed) + first / 8;
    if (lane_index() < count / 8) bytes[lane_index()] = bits >> lane_index() * 8;
  }
};

/// Eight lanes copy a row, a panel at a time. All addresses are ready before the buffer is free.
class RowCopier {
 public:
  FOVEAL_DEVICE RowCopier(const Block& to, RowShare share, const std::byte* own_row, int channels)
      : steps_(share.count / kRowsPerStep) {
    const int row = lane_index() / kLanes;
    const int channel = lane_index() % kLanes * 8;
    channels_ = channels - channel;
    FOVEAL_UNROLL
    for (int step = 0; step < kMostSteps; ++step) {
      const uint64_t from =
          __shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(own_row), step * kRowsPerStep + row);
      from_[step] = from + channel * 2;
      exists_ |= (from != 0 ? 1U : 0U) << step;
    }
    // The swizzle repeats every other step.
    for (int step = 0; step < 2; ++step)
      to_[step] = to.piece_address(share.first + step * kRowsPerStep + row, channel);
  }

  /// What is missing becomes zeros.
  template <int First, int Count>
  FOVEAL_DEVICE void copy_panels() const {
    FOVEAL_UNROLL
    for (int step = 0; step < kMostSteps; ++step) {
      if (step >= kLeastSteps && step >= steps_) break;
      const int channels = (exists_ >> step & 1) != 0 ? channels_ : 0;
      FOVEAL_UNROLL
      for (int panel = First; panel < First + Count; ++panel) {
        copy_piece(to_[step % 2] + step / 2 * 8 * kPanelRowBytes + panel * Block::kPanelBytes,
                   from_[step] + panel * kPanelRowBytes, panel * kPanelChannels < channels);
      }
    }
  }

 private:
  static constexpr int kLanes = 8;
  static constexpr int kRowsPerStep = kWarpSize / kLanes;
  static constexpr int kMostSteps = RowShare::kMostRows / kRowsPerStep;
  static constexpr int kLeastSteps = kKeys / kRowsPerStep - (kLoadingWarps - 1) * kMostSteps;

  int steps_;
  int channels_;
  uint32_t exists_ = 0;
  uint32_t to_[2];
  uint64_t from_[kMostSteps];
};

/// One warp's share of a block. Nothing here waits for the copies.
FOVEAL_DEVICE void gather_rows(const WideArguments& args, Storage& shared, const Load& load,
                               int warp) {
  const RowShare share(warp);
  const int channels = load.is_values ? args.source.dv : args.source.d;
  const std::byte* own_row = nullptr;
  share.find_own(args, load,
                 [&](const Rows& rows, Slot slot) { own_row = rows.row(slot, load.tile.kv_head); });

  // Prefetching the rows to L2 here makes the kernel slower.
  const RowCopier copier(shared.buffers[load.at.stage], share, own_row, channels);
  const auto announce = [&](int half) {
    Barrier& landed = shared.halves[half].full[load.at.stage];
    landed.arrive_after_pieces();
    __syncwarp();
    if (elected()) landed.arrive();
  };

  shared.halves[0].await_empty(load.at);
  copier.copy_panels<0, kHalfPanels>();
  share.list(shared.listed[load.at.stage], own_row != nullptr);
  announce(0);
  shared.halves[1].await_empty(load.at);
  copier.copy_panels<kHalfPanels, kHalfPanels>();
  if (channels > kMaxDv) copier.copy_panels<kHalves * kHalfPanels, 1>();
  announce(1);
}

}  // namespace foveal::cuda::sm90::wide
