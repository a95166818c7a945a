// Rows of fp8 or fp8_ds_mla on their way into a buffer. The codes take the way of fp8_bf16's, and a
// row's scale waits in a piece of each panel that they leave free.
#pragma once

#include "cuda/sm90/fp8.cuh"
#include "cuda/sm90/row_copies.cuh"
#include "cuda/sm90/wide/mixed_rows.cuh"

namespace foveal::cuda::sm90::wide {

/// The panel of MLA's rotary channels.
inline constexpr int kTailPanel = kHalves * kHalfPanels;

FOVEAL_DEVICE bool has_coded_tail(const Problem& p) {
  return p.d > kMaxDv && p.k.dtype == DType::fp8;
}

FOVEAL_DEVICE int channel_of_scale(int panel) { return channel_of_codes(panel, 0) ^ 8; }

/// One warp's share of a block.
FOVEAL_DEVICE void gather_fp8_rows(const WideArguments& args, Storage& shared, const Load& load,
                                   int warp) {
  constexpr int kScalePanels = kLatentScaleChannels / kPanelChannels;
  constexpr int kScales = kTailPanel / kScalePanels;
  const Problem& p = args.source;
  const RowShare share(warp);
  const std::byte* own_row = nullptr;
  const std::byte* own_scales = p.k.scales.data;
  share.find_own(args, load, [&](const Rows& /*rows*/, Slot slot) {
    own_row = p.k.row(slot, load.tile.kv_head);
    // A buffer is free only once the block before is widened, too late to wait for memory.
    const int bytes = p.k.dtype == DType::fp8 ? p.d : ds_mla_offset(kDsMlaChannels);
    prefetch_row(own_row, bytes);
    if (!args.has_head_scales)
      own_scales = p.k.scales.at(slot.outer, slot.token, load.tile.kv_head, 0);
  });

  Block& block = shared.buffers[load.at.stage];
  const int piece = lane_index() % RowCopier::kLanes;
  const RowCopier copier(share, own_row);
  const auto codes = copier.places(block, channel_of_codes(piece / 4, piece % 4));
  const bool exists = own_row != nullptr;
  const auto copy_scales = [&](int first_panel, int end_panel) {
    if (args.has_head_scales || lane_index() >= share.count) return;
#pragma unroll 1
    for (int panel = first_panel; panel < end_panel; ++panel) {
      copy_word(block.piece_address(share.first + lane_index(), channel_of_scale(panel)),
                own_scales + min(panel / kScalePanels, kScales - 1) * p.k.scales.strides[3],
                exists);
    }
  };

  shared.halves[0].await_empty(load.at);
  copier.copy<2, 2>(codes, 0, 0, kMaxCount);
  share.list(shared.listed[load.at.stage], exists);
  copy_scales(0, kHalfPanels);
  announce(shared, 0, load.at);
  shared.halves[1].await_empty(load.at);
  copier.copy<2, 2>(codes, kHalfPanels, kHalfChannels, kMaxCount);
  if (has_coded_tail(p)) {
    if (piece < 4) copier.copy<1>(codes, kTailPanel, kMaxDv, kMaxCount);
  } else if (p.d > kMaxDv) {
    copier.copy<1>(copier.places(block, piece * 8), kTailPanel, kDsMlaRotaryOffset, kMaxCount);
  }
  copy_scales(kHalfPanels, has_coded_tail(p) ? kTailPanel + 1 : kTailPanel);
  announce(shared, 1, load.at);
}

/// One accumulating warp turns its panel's codes into `T`, a row a lane. Those of the second half
/// also share out the rows of the tail.
template <class T>
FOVEAL_DEVICE void widen_fp8_panel(const WideArguments& args, Block& block, int own_panel) {
  constexpr int kTailRows = kKeys / kHalfPanels;
  const bool takes_tail =
      own_panel >= kHalfPanels && has_coded_tail(args.problem) && lane_index() < kTailRows;
#pragma unroll 1
  for (int place = lane_index(); place < kKeys + (takes_tail ? kTailRows : 0); place += kWarpSize) {
    const int panel = place < kKeys ? own_panel : kTailPanel;
    const int row = place < kKeys ? place : own_panel % kHalfPanels * kTailRows + lane_index();
    const float scale =
        args.has_head_scales
            ? 1
            : __uint_as_float(piece_of(block, panel, row, channel_of_scale(panel)).x);
    widen_row(block, panel, row, [&](uint32_t low, uint32_t high) {
      const uint2 pairs[2] = {widen_scaled<T>(low, scale), widen_scaled<T>(high, scale)};
      return uint4{pairs[0].x, pairs[0].y, pairs[1].x, pairs[1].y};
    });
  }
}

}  // namespace foveal::cuda::sm90::wide
