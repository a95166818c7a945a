// Rows of fp8_bf16 on their way into a buffer. A lane copies 16 channels to where they will end up,
// and later widens its own copy there, so no lane waits for another.
#pragma once

#include "cuda/sm90/wide/gather.cuh"

namespace foveal::cuda::sm90::wide {

inline constexpr int kCodedChannels = kMaxDv - kMixedChannels;
inline constexpr int kLanesPerRow = kHalfChannels / 16;

FOVEAL_DEVICE int mixed_channel(int half) {
  return half * kHalfChannels + lane_index() % kLanesPerRow * 16;
}

/// A row's adjacent scale bytes, a word for each half. Zeros without a row.
FOVEAL_DEVICE uint2 load_scales(const std::byte* bytes) {
  uint32_t words[kHalves] = {};
  if (bytes == nullptr) return {};
  FOVEAL_UNROLL
  for (int i = 0; i < kCodedChannels / kMixedChannels; ++i) {
    words[i / kHalfPanels] |= uint32_t{__ldg(reinterpret_cast<const uint8_t*>(bytes) + i)}
                              << i % kHalfPanels * 8;
  }
  return {words[0], words[1]};
}

/// Starts to copy a half of each row, whose addresses the lanes hold.
FOVEAL_DEVICE void copy_mixed(Block& to, RowShare share, int half, const std::byte* own_row) {
  const int channel = mixed_channel(half);
  const int offset = channel + max(channel - kCodedChannels, 0);
#pragma unroll 4
  for (int step = 0; step < share.count; step += 2) {
    const int row = step + lane_index() / kLanesPerRow;
    const uint64_t from = __shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(own_row), row);
    copy_piece(to.piece_address(share.first + row, channel), from + offset, from != 0);
    if (channel >= kCodedChannels) {
      copy_piece(to.piece_address(share.first + row, channel + 8), from + offset + 16, from != 0);
    }
  }
}

/// Turns what `copy_mixed` has brought into bf16. The lanes hold their rows' scales.
FOVEAL_DEVICE void widen_mixed(Block& block, RowShare share, int half, uint32_t own_scales) {
  constexpr int kBurst = 4;
  const int channel = mixed_channel(half);
  auto& panel = block.panels[channel / kPanelChannels];
  const auto piece = [&](int row, int index) -> uint4& {
    return reinterpret_cast<uint4*>(panel[share.first + row])[((channel / 8 + index) ^ row) % 8];
  };
#pragma unroll 1
  for (int step = 0; step < share.count; step += 2 * kBurst) {
    const int first = step + lane_index() / kLanesPerRow;
    uint4 codes[kBurst];
    uint32_t scales[kBurst];
    FOVEAL_UNROLL
    for (int i = 0; i < kBurst; ++i) {
      codes[i] = piece(first + 2 * i, 0);
      scales[i] = __shfl_sync(kWholeWarp, own_scales, first + 2 * i);
    }
    if (channel >= kCodedChannels) continue;
    FOVEAL_UNROLL
    for (int i = 0; i < kBurst; ++i) {
      const auto bits =
          static_cast<uint8_t>(scales[i] >> channel / kMixedChannels % kHalfPanels * 8);
      const auto scale =
          same_bits<__nv_bfloat162>(__byte_perm(__float_as_uint(from_e8m0(bits)), 0, 0x3232));
      piece(first + 2 * i, 0) = widen_codes(codes[i].x, codes[i].y, scale);
      piece(first + 2 * i, 1) = widen_codes(codes[i].z, codes[i].w, scale);
    }
  }
}

/// One warp's share of every block. A block is widened only after the next one's rows are looked
/// up, so the two waits for memory overlap.
class MixedLoader {
 public:
  FOVEAL_DEVICE MixedLoader(const WideArguments& args, Storage& shared, int warp)
      : args_(args), shared_(shared), share_(warp) {}

  FOVEAL_DEVICE void run() {
    for_each_load(args_, shared_, [&](const Load& load) { start(load); });
    finish_copied();
  }

 private:
  FOVEAL_DEVICE void start(const Load& load) {
    const std::byte* own_row = nullptr;
    const std::byte* own_scales = nullptr;
    share_.find_own(args_, load, [&](const Rows& rows, Slot slot) {
      own_row = rows.row(slot, load.tile.kv_head);
      own_scales = rows.scales.at(slot.outer, slot.token, load.tile.kv_head, 0);
    });
    if (own_row != nullptr) {
      FOVEAL_UNROLL
      for (int byte = 0; byte < kMaxDv + kMixedChannels; byte += 128)
        prefetch_to_l2(own_row + byte);
      prefetch_to_l2(own_scales);
    }
    finish_copied();
#pragma unroll 1
    for (int half = 0; half < kHalves; ++half) {
      shared_.halves[half].await_empty(load.at);
      copy_mixed(shared_.buffers[load.at.stage], share_, half, own_row);
    }
    share_.list(shared_.listed[load.at.stage], own_row != nullptr);
    copied_stage_ = load.at.stage;
    copied_scales_ = load_scales(own_scales);
  }

  FOVEAL_DEVICE void finish_copied() {
    if (copied_stage_ < 0) return;
    asm volatile("cp.async.wait_all;" ::: "memory");
#pragma unroll 1
    for (int half = 0; half < kHalves; ++half) {
      widen_mixed(shared_.buffers[copied_stage_], share_, half,
                  half == 0 ? copied_scales_.x : copied_scales_.y);
      fence_async_proxy();
      // As often as a warp that only copies arrives.
      Barrier& landed = shared_.halves[half].full[copied_stage_];
      landed.arrive();
      if (lane_index() == 0) landed.arrive();
    }
  }

  const WideArguments& args_;
  Storage& shared_;
  const RowShare share_;
  int copied_stage_ = -1;
  uint2 copied_scales_{};
};

}  // namespace foveal::cuda::sm90::wide
