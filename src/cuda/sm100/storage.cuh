// A thread block's warps and its shared memory.
#pragma once

#include "cuda/sm100/arguments.hpp"
#include "cuda/sm100/tcgen05.cuh"
#include "cuda/tma/rings.cuh"

namespace foveal::cuda::sm100 {

inline constexpr int kDrawingWarp = 0;
inline constexpr int kIssuingWarp = 1;
inline constexpr int kKeyWarp = 2;
inline constexpr int kValueWarp = 3;
/// A multiple of 4, since a warp's number decides its lanes of tensor memory.
inline constexpr int kFirstScorer = 4;
/// Gathering warps follow the scorers, in two warpgroups.
inline constexpr int kGatherers = 2 * kWarpgroupWarps;
inline constexpr int kListStages = 4;

/// One compiled kernel: an element type and a row of `kShapes`.
template <class Element, int Index>
struct Config {
  using T = Element;
  static constexpr bool kIsBFloat = std::is_same_v<T, BFloat>;
  static constexpr int kRows = kShapes[Index].rows;
  static constexpr int kKeys = kRows;
  static constexpr int kSlabs = kShapes[Index].slabs;
  static constexpr int kScorers = kShapes[Index].scorers();
  static constexpr int kPanels = kShapes[Index].panels();
  static constexpr int kPanelBytes = kShapes[Index].panel_bytes();
  static constexpr bool kCanGather = Index == kWide;
  static constexpr int kFirstGatherer = kFirstScorer + kScorers;
  static constexpr int kMostThreads = (kFirstGatherer + (kCanGather ? kGatherers : 0)) * kWarpSize;
  static_assert(kShapes[Index].columns() <= kTensorColumns);

  FOVEAL_DEVICE static constexpr Shape shape() {
    constexpr Shape kShape = kShapes[Index];
    return kShape;
  }
};

/// A slot of a stream, named by its first panel, and the parity of the lap.
struct Place {
  int panel;
  uint32_t parity = 0;

  FOVEAL_DEVICE explicit Place(const Stream& stream) : panel(stream.first_panel) {}

  FOVEAL_DEVICE void advance(const Stream& stream) {
    panel += stream.slot_panels;
    if (panel == stream.end_panel) panel = stream.first_panel, parity ^= 1;
  }
};

/// Calls `visit(slot, channel)` on the slots of a block, and moves `at` past them.
template <class Visit>
FOVEAL_DEVICE void for_each_slot(const Stream& stream, Place& at, Visit visit) {
#pragma unroll 1
  for (int panel = 0; panel < stream.block_panels; panel += stream.slot_panels) {
    visit(at, panel * kPanelChannels);
    at.advance(stream);
  }
}

/// The parities of an array of barriers, which may each go at their own pace.
class Parities {
 public:
  FOVEAL_DEVICE uint32_t next(int index) {
    bits_ ^= 1U << index;
    return ~bits_ >> index & 1;
  }

 private:
  uint32_t bits_ = 0;
};

template <class C>
struct Storage {
  Mailbox mailbox;
  /// From the warp that draws them to all others. A tile of no blocks ends the work.
  Tile tiles[kTileStages];
  Ring<kTileStages> tile_ring;
  /// The key loader is near the end of its tile. Drawing a job sooner would upset the balance.
  Barrier tile_wanted;

  Barrier queries_full[C::kSlabs];
  Barrier queries_empty[C::kSlabs];
  /// For the slot that starts at a panel.
  Barrier full[C::kPanels];
  Barrier empty[C::kPanels];
  /// A block of values that runs past its sequence has landed, and can be cleaned.
  Barrier tail_landed;

  /// A buffer holds scores, or all scorers have turned them into probabilities.
  Barrier scored[kScoreBuffers];
  Barrier probs_ready[kScoreBuffers];
  /// A slab's output holds one more block.
  Barrier summed[C::kSlabs];

  /// A bit for each gathered key that counts.
  uint2 lists[kListStages];
  Ring<kListStages> list_ring;

  alignas(1024) std::byte panels[C::kPanels][C::kRows][kPanelRowBytes];

  FOVEAL_DEVICE void init(const Arguments& args) {
    const int loaders = args.gathers ? kGatherers : args.shares_values ? 1 : 2;
    tile_ring.init(1 + C::kScorers + loaders);
    tile_wanted.init(1);
    tail_landed.init(1);
    for (int slab = 0; slab < C::kSlabs; ++slab) {
      queries_full[slab].init(1);
      queries_empty[slab].init(1);
      summed[slab].init(1);
    }
    for (Barrier& barrier : full) barrier.init(args.gathers ? kWarpgroupWarps * kWarpSize : 1);
    for (Barrier& barrier : empty) barrier.init(1);
    for (Barrier& barrier : scored) barrier.init(1);
    for (Barrier& barrier : probs_ready) barrier.init(C::kScorers);
    if (C::kCanGather) list_ring.init(C::kScorers, kWarpgroupWarps);
    fence_async_proxy();
  }

  FOVEAL_DEVICE uint32_t panel_address(int panel) const { return shared_address(panels[panel]); }

  FOVEAL_DEVICE void publish_tile(Cursor<kTileStages> at, const Tile& tile) {
    await(tile_ring.empty[at.stage], at.parity ^ 1);
    if (elected()) tiles[at.stage] = tile;
    arrive(tile_ring.full[at.stage]);
  }

  /// Calls `work(tile, blocks)` on each of the block's tiles.
  template <class Work>
  FOVEAL_DEVICE void for_each_tile(Work work) {
    // A count takes one register where a cursor takes two, and the wide kernel has none to spare.
    for (uint32_t count = 0;; ++count) {
      const Cursor<kTileStages> at{static_cast<int>(count % kTileStages), count / kTileStages % 2};
      await(tile_ring.full[at.stage], at.parity);
      const int blocks = uniform(tiles[at.stage].blocks);
      if (blocks == 0) return;
      work(tiles[at.stage], blocks);
      arrive(tile_ring.empty[at.stage]);
    }
  }
};

}  // namespace foveal::cuda::sm100
