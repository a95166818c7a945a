// A thread block's shared memory: queues from the producer warps to the consumer warpgroups.
#pragma once

#include "cuda/schedule/key_blocks.cuh"
#include "cuda/schedule/tile_walk.cuh"
#include "cuda/sm90/fp8.cuh"
#include "cuda/sm90/shapes.hpp"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/tma/rings.cuh"

namespace foveal::cuda::sm90 {

/// One compiled kernel: an element type, a row of `kShapes`, a kind of scores and the blocks that
/// it takes.
template <class Element, int Index, Scores Kind, Blocks Taken>
struct Config {
  using T = Element;
  using BlockCursor = KeyBlocks<kShapes[Index].block_keys, Taken == Blocks::listed>;
  static constexpr bool kDrops = Kind == Scores::dropped;
  static constexpr Scores kScores = kDrops ? Scores::general : Kind;
  static constexpr int kD = kShapes[Index].d;
  static constexpr Fp8 kFp8 = kShapes[Index].fp8;
  static constexpr bool kLoadsCodes = kFp8 == Fp8::cache || kFp8 == Fp8::all;
  /// What the 16-bit products take.
  using Factor = std::conditional_t<kLoadsCodes, Half, T>;
  /// The width of a query, and of a key in the product, in 16-bit units.
  static constexpr int kQueryWidth = kFp8 == Fp8::all ? kD / 2 : kD;
  static constexpr int kDv = kShapes[Index].dv;
  static constexpr int kValueWidth = kFp8 == Fp8::all ? kDv / 2 : kDv;
  static constexpr int kSlabs = kShapes[Index].slabs;
  static constexpr int kKeys = kShapes[Index].block_keys;
  static constexpr int kKeyStages = kShapes[Index].key_stages;
  static constexpr int kQueryStages = kShapes[Index].query_stages;
  static constexpr Walk kWalk = Taken == Blocks::listed          ? Walk::skips_blocks
                                : Taken == Blocks::cascaded      ? Walk::shares_prefixes
                                : kShapes[Index].splits_evenly() ? Walk::splits_evenly
                                                                 : Walk::plain;
  static constexpr bool kPingPongs = kSlabs > 1 && kFp8 != Fp8::all;
  /// wgmma may read what cp.async wrote only after a fence, which waits for all of a warp's copies.
  /// So a decode, which needs many in flight, leaves the fence to its consumers.
  static constexpr bool kFencesGathers = kSlabs == 1 && kFp8 == Fp8::none;
  /// Whether a block's keys share their values' slot of `value_ring`.
  static constexpr bool kHasOneRing = kFp8 == Fp8::all;
  /// Whether the next tile's queries can be there before this tile ends.
  static constexpr bool kOverlapsTiles = kShapes[Index].has_spare_queries();
  /// Whether the output can leave through the queries' buffer without holding up the next ones.
  static constexpr bool kStagesOutput = kShapes[Index].has_spare_queries();

  static constexpr int kThreads = (kSlabs + 1) * kWarpgroupThreads;
  /// The warpgroups share out what the block got at its launch, in steps of 8 registers a thread.
  static constexpr int kLaunchRegisters = 65536 / kThreads / 8 * 8;
  static constexpr int kProducerRegisters = kFp8 == Fp8::cache ? 56 : kSlabs == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters =
      (kLaunchRegisters * (kSlabs + 1) - kProducerRegisters) / kSlabs;
};

template <class C, Scores = C::kScores>
struct ValueSlot {
  SharedTile<C::kKeys, C::kValueWidth> rows;
};

template <class C, Scores Kind>
requires(C::kFp8 == Fp8::all) struct ValueSlot<C, Kind> {
  SharedTile<C::kKeys, C::kValueWidth> rows;
  /// As further channels, they make the product sum the probabilities too.
  SharedTile<8, kPanelChannels> ones;
};

template <class C, Scores = C::kScores>
struct BiasSlots {};

/// A block's bias shares its keys' place in their ring. That of its values is given back a step
/// later, which would leave the next load too little time.
template <class C>
struct BiasSlots<C, Scores::biased> {
  SharedTile<kSlabRows, C::kKeys> bias[C::kKeyStages][C::kSlabs];
};

template <class C>
struct Storage : BiasSlots<C>, TileQueue {
  SharedTile<kSlabRows, C::kD> queries[C::kQueryStages][C::kSlabs];
  SharedTile<C::kKeys, C::kQueryWidth> keys[C::kKeyStages];
  ValueSlot<C> values[C::kKeyStages];

  Ring<C::kQueryStages> query_rings[C::kSlabs];
  Ring<C::kKeyStages> key_ring;
  Ring<C::kKeyStages> value_ring;
  /// The key loader is near the end of its tile. Drawing a job sooner would upset the balance.
  Barrier tile_wanted;
  /// A block of values that runs past its sequence has landed, and can be cleaned.
  Barrier tail_landed;
  /// An fp8 block has landed, and can be prepared.
  Barrier keys_landed[C::kKeyStages];
  Barrier values_landed[C::kKeyStages];

  FOVEAL_DEVICE void init() {
    constexpr int kConsumerWarps = C::kSlabs * kWarpgroupWarps;
    for (auto& ring : query_rings) ring.init(kWarpgroupWarps);
    key_ring.init(kConsumerWarps);
    value_ring.init(kConsumerWarps, C::kHasOneRing ? 2 : 1);
    tile_ring.init(kConsumerWarps + 3);
    tile_wanted.init(1);
    tail_landed.init(1);
    for (int stage = 0; C::kLoadsCodes && stage < C::kKeyStages; ++stage) {
      keys_landed[stage].init(1);
      values_landed[stage].init(C::kHasOneRing ? 2 : 1);
    }
    fence_async_proxy();
  }
};

}  // namespace foveal::cuda::sm90
