// The warps that fill the streams a row at a time: for listed keys, for fp8_bf16, and for pages too
// small for TMA.
#pragma once

#include "cuda/sm100/loaders.cuh"
#include "cuda/tma/gathered_rows.cuh"

namespace foveal::cuda::sm100 {

/// A warp brings 16 rows of a block, eight lanes a row. One warpgroup takes the keys and one the
/// values. Where those are the same the warpgroups take turns, so that two blocks are looked up at
/// once. A slot is one panel.
template <class C>
class Gatherer {
 public:
  FOVEAL_DEVICE Gatherer(const Arguments& args, Storage<C>& shared, int warp)
      : args_(args),
        shared_(shared),
        warp_(warp),
        of_keys_(args.shares_values || warp < kWarpgroupWarps),
        stream_(of_keys_ ? args.keys : args.values),
        at_(stream_) {}

  FOVEAL_DEVICE void run() {
    bool has_turn = !args_.shares_values || warp_ < kWarpgroupWarps;
    for_each_block(args_, shared_, warp_ == 0, [&](const Tile& tile, int first_key) {
      if (first_key == tile.first_key)
        listing_ = listing_of(args_.source, args_.schedule.tiling, tile);
      if (has_turn) {
        gather(tile, first_key);
      } else {
        for_each_slot(stream_, at_, [](Place, int) {});
      }
      has_turn = has_turn != args_.shares_values;
      list_at_.advance();
    });
  }

 private:
  static constexpr int kRows = C::kKeys / kWarpgroupWarps;
  static constexpr int kLanesPerRow = 8;
  static constexpr int kRowsPerStep = kWarpSize / kLanesPerRow;
  static constexpr int kSteps = kRows / kRowsPerStep;
  /// The panels of an fp8_bf16 row that are codes. One in bf16 follows them.
  static constexpr int kCodedPanels = 7;

  FOVEAL_DEVICE int first_row() const { return warp_ % kWarpgroupWarps * kRows; }
  FOVEAL_DEVICE static int row_of(int step) {
    return step * kRowsPerStep + lane_index() / kLanesPerRow;
  }
  /// Which 8 channels of each panel are the lane's.
  FOVEAL_DEVICE static int piece() { return lane_index() % kLanesPerRow; }

  /// Lane `n` finds row `n`. This is a step's row, as found by its lane.
  FOVEAL_DEVICE static const std::byte* of_step(const std::byte* found, int step) {
    return same_bits<const std::byte*>(
        __shfl_sync(kWholeWarp, same_bits<uint64_t>(found), row_of(step)));
  }

  FOVEAL_DEVICE uint4& destination(Place slot, int step) const {
    const int row = first_row() + row_of(step);
    return reinterpret_cast<uint4*>(shared_.panels[slot.panel][row])[(piece() ^ row) % 8];
  }

  FOVEAL_DEVICE void gather(const Tile& tile, int first_key) {
    const bool is_mixed = C::kIsBFloat && args_.source.k.dtype == DType::fp8_bf16;
    const std::byte* row = nullptr;
    const std::byte* scales = nullptr;
    const auto note = [&](const Rows& rows, Slot slot) {
      row = rows.row(slot, tile.kv_head);
      if (is_mixed) scales = rows.scales.at(slot.outer, slot.token, tile.kv_head, 0);
    };
    if (lane_index() < kRows) {
      find_row<C::kKeys>(args_.source, listing_, tile, first_key + first_row() + lane_index(),
                         !of_keys_, args_.schedule.fault_flag, note);
    }
    const uint32_t found = __ballot_sync(kWholeWarp, row != nullptr);
    if (of_keys_) list(found);
    if (is_mixed) {
      widen_rows(row, scales);
    } else {
      copy_rows(row);
    }
  }

  /// Tells the scorers which of the rows exist.
  FOVEAL_DEVICE void list(uint32_t found) {
    static_assert(kRows == 16);
    await(shared_.list_ring.empty[list_at_.stage], list_at_.parity ^ 1);
    auto* parts = reinterpret_cast<uint16_t*>(&shared_.lists[list_at_.stage]);
    if (lane_index() == 0) parts[warp_ % kWarpgroupWarps] = found;
    arrive(shared_.list_ring.full[list_at_.stage]);
  }

  /// Nothing here waits for the copies. What is missing becomes zeros.
  FOVEAL_DEVICE void copy_rows(const std::byte* found) {
    const int channels = of_keys_ ? args_.source.d : args_.source.dv;
    uint64_t rows[kSteps];
    FOVEAL_UNROLL
    for (int step = 0; step < kSteps; ++step)
      rows[step] = same_bits<uint64_t>(of_step(found, step));
    for_each_slot(stream_, at_, [&](Place slot, int first_channel) {
      const int channel = first_channel + piece() * 8;
      await(shared_.empty[slot.panel], slot.parity ^ 1);
      FOVEAL_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        copy_piece(shared_address(&destination(slot, step)), rows[step] + channel * 2,
                   rows[step] != 0 && channel < channels);
      }
      shared_.full[slot.panel].arrive_after_pieces();
    });
  }

  template <class Bytes>
  FOVEAL_DEVICE static Bytes fetch(const std::byte* row, int offset) {
    return row == nullptr ? Bytes{} : __ldg(reinterpret_cast<const Bytes*>(row + offset));
  }

  /// The whole block is on its way to the registers before its first slot has to be free.
  FOVEAL_DEVICE void widen_rows(const std::byte* found, const std::byte* found_scales) {
    uint2 codes[kSteps][kCodedPanels];
    uint4 wide[kSteps];
    uint32_t scales[kSteps];  // Each lane of a row has one panel's.
    FOVEAL_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const std::byte* row = of_step(found, step);
      FOVEAL_UNROLL
      for (int panel = 0; panel < kCodedPanels; ++panel) {
        codes[step][panel] = fetch<uint2>(row, panel * kPanelChannels + piece() * 8);
      }
      wide[step] = fetch<uint4>(row, kCodedPanels * kPanelChannels + piece() * 16);
      scales[step] = fetch<uint8_t>(of_step(found_scales, step), min(piece(), kCodedPanels - 1));
    }
    FOVEAL_UNROLL
    for (int panel = 0; panel < kCodedPanels; ++panel) {
      fill_slot([&](int step) {
        const float scale = from_e8m0(__shfl_sync(kWholeWarp, scales[step], panel, kLanesPerRow));
        return widen_codes(codes[step][panel].x, codes[step][panel].y, __float2bfloat162_rn(scale));
      });
    }
    fill_slot([&](int step) { return wide[step]; });
  }

  template <class Piece>
  FOVEAL_DEVICE void fill_slot(Piece piece_of_step) {
    __syncwarp();
    await(shared_.empty[at_.panel], at_.parity ^ 1);
    FOVEAL_UNROLL
    for (int step = 0; step < kSteps; ++step) destination(at_, step) = piece_of_step(step);
    fence_async_proxy();
    shared_.full[at_.panel].arrive();
    at_.advance(stream_);
  }

  const Arguments& args_;
  Storage<C>& shared_;
  const int warp_;
  const bool of_keys_;
  const Stream stream_;
  Place at_;
  Listing listing_;
  Cursor<kListStages> list_at_;
};

}  // namespace foveal::cuda::sm100
