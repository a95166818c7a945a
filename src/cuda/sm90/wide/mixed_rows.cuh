// Rows of fp8_bf16 on their way into a buffer. The loaders copy every 16 codes to a half of where
// their bf16 will lie, and the accumulators widen them there while the tensor cores work.
#pragma once

#include "cuda/sm90/wide/gather.cuh"

namespace foveal::cuda::sm90::wide {

static_assert(kMixedChannels == kPanelChannels, "a panel's row has one scale");
inline constexpr int kCodedPanels = kMaxDv / kPanelChannels - 1;
inline constexpr int kCodedChannels = kCodedPanels * kPanelChannels;

/// A row's scale bytes for the panels of a half lie in the panel that this head size leaves free.
FOVEAL_DEVICE uint32_t& scales_of(Block& block, int half, int row) {
  return reinterpret_cast<uint32_t*>(block.panels[kHalves * kHalfPanels])[half * kKeys + row];
}

/// Odd panels keep their codes in the second half, which spreads a row's copies over all banks.
FOVEAL_DEVICE int channel_of_codes(int panel, int group) {
  return panel * kPanelChannels + group * 16 + panel % 2 * 8;
}

/// One warp's share of a block.
FOVEAL_DEVICE void gather_mixed_rows(const WideArguments& args, Storage& shared, const Load& load,
                                     int warp) {
  constexpr int kRowBytes = kCodedChannels + kPanelRowBytes;
  const RowShare share(warp);
  const std::byte* own_row = nullptr;
  uint8_t scales[kHalves * kHalfPanels] = {};
  share.find_own(args, load, [&](const Rows& rows, Slot slot) {
    own_row = rows.row(slot, load.tile.kv_head);
    const std::byte* bytes = rows.scales.at(slot.outer, slot.token, load.tile.kv_head, 0);
    FOVEAL_UNROLL
    for (int i = 0; i < kCodedPanels; ++i)
      scales[i] = __ldg(reinterpret_cast<const uint8_t*>(bytes) + i);
  });

  Block& block = shared.buffers[load.at.stage];
  const int piece = lane_index() % RowCopier::kLanes;
  const RowCopier copier(share, own_row);
  const auto codes = copier.places(block, channel_of_codes(piece / 4, piece % 4));
  const auto finish_half = [&](int half) {
    if (lane_index() < share.count) {
      memcpy(&scales_of(block, half, share.first + lane_index()), &scales[half * kHalfPanels],
             kHalfPanels);
    }
    announce(shared, half, load.at);
  };

  shared.halves[0].await_empty(load.at);
  copier.copy<2, 2>(codes, 0, 0, kRowBytes);
  share.list(shared.listed[load.at.stage], own_row != nullptr);
  finish_half(0);
  shared.halves[1].await_empty(load.at);
  copier.copy<1>(codes, 4, 4 * kPanelChannels, kRowBytes);
  if (piece < 4) copier.copy<1>(codes, 6, 6 * kPanelChannels, kRowBytes);
  copier.copy<1>(copier.places(block, piece * 8), kCodedPanels, kCodedChannels, kRowBytes);
  finish_half(1);
}

FOVEAL_DEVICE uint4& piece_of(Block& block, int panel, int row, int channel) {
  return reinterpret_cast<uint4*>(block.panels[panel][row])[(channel / 8 ^ row) & 7];
}

/// Widens one row of a panel in place. `widen` takes eight codes as two words.
template <class Widen>
FOVEAL_DEVICE void widen_row(Block& block, int panel, int row, Widen widen) {
  uint4 next = piece_of(block, panel, row, channel_of_codes(panel, 0));
  FOVEAL_UNROLL
  for (int group = 0; group < 4; ++group) {
    const uint4 codes = next;
    if (group < 3) next = piece_of(block, panel, row, channel_of_codes(panel, group + 1));
    piece_of(block, panel, row, group * 16) = widen(codes.x, codes.y);
    piece_of(block, panel, row, group * 16 + 8) = widen(codes.z, codes.w);
  }
}

/// One accumulating warp turns its panel's codes into bf16, a row a lane.
FOVEAL_DEVICE void widen_mixed_panel(Block& block, int panel) {
  if (panel >= kCodedPanels) return;
#pragma unroll 1
  for (int row = lane_index(); row < kKeys; row += kWarpSize) {
    const auto byte =
        static_cast<uint8_t>(scales_of(block, panel / kHalfPanels, row) >> panel % kHalfPanels * 8);
    const auto scale =
        same_bits<__nv_bfloat162>(__byte_perm(__float_as_uint(from_e8m0(byte)), 0, 0x3232));
    widen_row(block, panel, row,
              [&](uint32_t low, uint32_t high) { return widen_codes(low, high, scale); });
  }
}

}  // namespace foveal::cuda::sm90::wide
