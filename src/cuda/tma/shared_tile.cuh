// Tiles in shared memory, and their ways to and from global memory and registers.
#pragma once

#include "core/sequence.hpp"
#include "cuda/ptx/fragment.cuh"
#include "cuda/tma/async.cuh"
#include "cuda/tma/layout.hpp"

namespace foveal::cuda {

/// `Tokens` rows of 16-bit channels, as TMA's 128-byte swizzle leaves them: panels of 64 channels,
/// in which a row's 16-byte pieces are permuted by the row's number.
template <int Tokens, int Channels>
struct alignas(1024) SharedTile {
  static constexpr int kPanels = ceil_div(Channels, kPanelChannels);
  static constexpr int kPanelBytes = Tokens * kPanelRowBytes;

  std::byte panels[kPanels][Tokens][kPanelRowBytes];

  /// The `index`th run of `Width` channels.
  template <int Width>
  FOVEAL_DEVICE SharedTile<Tokens, Width>& part(int index) {
    return reinterpret_cast<SharedTile<Tokens, Width>*>(this)[index];
  }

  /// Where 8 channels of a row are.
  FOVEAL_DEVICE uint32_t piece_address(uint32_t row, uint32_t channel) const {
    return shared_address(panels[channel / kPanelChannels][row]) + ((channel / 8 ^ row) % 8) * 16;
  }
  /// Where a lane points for `load_matrices` on 16 rows by 16 channels.
  FOVEAL_DEVICE uint32_t matrix_address(int first_row, int first_channel,
                                        uint32_t lane = lane_index()) const {
    const uint32_t row = first_row + lane % 16;
    const uint32_t piece = first_channel % kPanelChannels / 8 + lane / 16;
    return shared_address(panels[first_channel / kPanelChannels][row]) + (piece ^ lane % 8) * 16;
  }

  /// wgmma's descriptor of the 16 channels from `channel` on, for a product over channels.
  FOVEAL_DEVICE uint64_t channel_slice(int channel) const {
    return descriptor(channel / kPanelChannels * kPanelBytes + channel % kPanelChannels * 2);
  }
  /// The same for the 16 rows from `token` on, for a product over rows.
  FOVEAL_DEVICE uint64_t token_slice(int token, int first_panel) const {
    return descriptor(first_panel * kPanelBytes + token * kPanelRowBytes);
  }

 private:
  /// Address, panel stride and the stride of 8 rows, all in units of 16 bytes, and the swizzle.
  FOVEAL_DEVICE uint64_t descriptor(uint32_t offset) const {
    constexpr uint32_t kHigh = 1U << 30 | 8 * kPanelRowBytes / 16;
    const uint32_t low = (shared_address(this) >> 4 & 0x3FFFU) + (kPanelBytes / 16 << 16);
    return uint64_t{kHigh} << 32 | (low + offset / 16);
  }
};

/// Copies a box of rows to `first_row` of a tile, into the panels `First`, `First + Step` and so
/// on.
template <int First = 0, int Step = 1, int Tokens, int Channels>
FOVEAL_DEVICE void copy_rows(SharedTile<Tokens, Channels>& to, int first_row,
                             const CUtensorMap& map, BoxCoord at, Barrier& landed,
                             bool is_read_once = false) {
  FOVEAL_UNROLL
  for (int panel = First; panel < to.kPanels; panel += Step, at.channel += kPanelChannels) {
    copy_box(to.panels[panel][first_row], map, at, landed, is_read_once);
  }
}

template <int Channels, class Source>
FOVEAL_DEVICE void store_rows(const Source& from, int first_row, const CUtensorMap& map,
                              BoxCoord at) {
  FOVEAL_UNROLL
  for (int panel = 0; panel * kPanelChannels < Channels; ++panel, at.channel += kPanelChannels) {
    store_box(from.panels[panel][first_row], map, at);
  }
}

template <int Channels>
FOVEAL_DEVICE void prefetch_rows(const CUtensorMap& map, BoxCoord at) {
  for (; at.channel < Channels; at.channel += kPanelChannels) prefetch_box(map, at);
}

/// One warp zeroes the rows of a panel that are not among the `kept`.
template <int Tokens>
FOVEAL_DEVICE void zero_rows_outside(std::byte (&panel)[Tokens][kPanelRowBytes], KeyRange kept) {
  auto* pieces = reinterpret_cast<uint4*>(panel);
#pragma unroll 1
  for (int i = lane_index(); i < kept.lo * 8; i += kWarpSize) pieces[i] = {};
  for (int i = min(kept.hi, Tokens) * 8 + lane_index(); i < Tokens * 8; i += kWarpSize)
    pieces[i] = {};
  fence_async_proxy();
  __syncwarp();
}

/// A warp zeroes those of its 16 rows of a slab that are never loaded. Their results are dropped,
/// but large leftovers would keep the softmax on its slow path.
template <int Channels>
FOVEAL_DEVICE void zero_idle_rows(SharedTile<kSlabRows, Channels>& slab, int first_row,
                                  int loaded_rows) {
#pragma unroll 1
  for (int row = max(first_row, loaded_rows) + lane_index() / 8; row < first_row + 16; row += 4) {
    for (auto& panel : slab.panels) reinterpret_cast<uint4*>(panel[row])[lane_index() % 8] = {};
  }
  fence_async_proxy();
  __syncwarp();
}

/// Writes a warp's rows, each times its factor, where TMA can read them.
template <class T, class Target, int Channels>
FOVEAL_DEVICE void write_rows(Target& to, int first_row, const Fragment<Channels>& from,
                              const float (&factors)[2]) {
  const auto lane = static_cast<uint32_t>(lane_register());
  FOVEAL_UNROLL
  for (int channel = 0; channel < Channels; channel += 16) {
    uint32_t pairs[4];
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float* pair = &from.values[channel / 2 + i * 2];
      pairs[i] = pack<T>(pair[0] * factors[i % 2], pair[1] * factors[i % 2]);
    }
    store_matrices(to.matrix_address(first_row, channel, lane), pairs);
  }
  fence_async_proxy();
}

/// Scales a warp's scores and adds their rows of a bias.
template <class T, int Keys>
FOVEAL_DEVICE void scale_and_add(Fragment<Keys>& scores, float scale,
                                 const SharedTile<kSlabRows, Keys>& bias, int first_row) {
  FOVEAL_UNROLL
  for (int key = 0; key < Keys; key += 16) {
    uint32_t pairs[4];
    load_matrices(pairs, bias.matrix_address(first_row, key));
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      float* pair = &scores.values[key / 2 + i * 2];
      pair[0] = fmaf(pair[0], scale, unpack<T>(pairs[i]).x);
      pair[1] = fmaf(pair[1], scale, unpack<T>(pairs[i]).y);
    }
  }
}

}  // namespace foveal::cuda
