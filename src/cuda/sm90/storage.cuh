// A thread block's shared memory: queues from the producer warps to the consumer warpgroups.
#pragma once

#include "cuda/sm90/async.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/tiles.cuh"

namespace foveal::cuda::sm90 {

/// One compiled kernel: an element type, a row of `kShapes` and a kind of scores.
template <class Element, int Index, Scores Kind>
struct Config {
  using T = Element;
  static constexpr Scores kScores = Kind;
  static constexpr int kD = kShapes[Index].d;
  static constexpr int kDv = kShapes[Index].dv;
  static constexpr int kSlabs = kShapes[Index].slabs;
  static constexpr int kKeys = kShapes[Index].block_keys;
  static constexpr int kKeyStages = kShapes[Index].key_stages;
  static constexpr int kQueryStages = kShapes[Index].query_stages;
  static constexpr bool kTakesTurns = kSlabs > 1;
  /// Whether the next tile's queries can be there before this tile ends.
  static constexpr bool kOverlapsTiles = kQueryStages > 1;
  /// Whether the output can leave through the queries' buffer without holding up the next ones.
  static constexpr bool kStagesOutput = kQueryStages > 1;

  static constexpr int kThreads = (kSlabs + 1) * kWarpgroupThreads;
  /// The warpgroups share out what the block got at its launch, in steps of 8 registers a thread.
  static constexpr int kLaunchRegisters = 65536 / kThreads / 8 * 8;
  static constexpr int kProducerRegisters = kSlabs == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters =
      (kLaunchRegisters * (kSlabs + 1) - kProducerRegisters) / kSlabs;
};

/// A place in a ring of `Stages` slots, and the parity of the lap.
template <int Stages>
struct Cursor {
  int stage = 0;
  uint32_t parity = 0;

  FOVEAL_DEVICE Cursor next() const {
    const bool wraps = stage == Stages - 1;
    return {wraps ? 0 : stage + 1, parity ^ (wraps ? 1 : 0)};
  }
  FOVEAL_DEVICE void advance() { *this = next(); }
};

/// The barriers of a ring with one writer. Whole warps read, and each gives a slot back by itself.
template <int Stages>
struct Ring {
  Barrier full[Stages];
  Barrier empty[Stages];

  FOVEAL_DEVICE void init(int reading_warps) {
    for (int stage = 0; stage < Stages; ++stage) {
      full[stage].init(1);
      empty[stage].init(reading_warps);
    }
  }
  FOVEAL_DEVICE void await_empty(Cursor<Stages> at) { empty[at.stage].wait(at.parity ^ 1); }
  FOVEAL_DEVICE void await_released(Cursor<Stages> at) { empty[at.stage].wait(at.parity); }
  FOVEAL_DEVICE void await_full(Cursor<Stages> at) { full[at.stage].wait(at.parity); }
  FOVEAL_DEVICE void release(Cursor<Stages>& at) {
    if (elected()) empty[at.stage].arrive();
    at.advance();
  }
  FOVEAL_DEVICE void skip(Cursor<Stages>& at) {
    await_full(at);
    release(at);
  }
};

/// Consumers hold the tile that they finish and the one that they start; the rest is look-ahead.
inline constexpr int kTileStages = 6;

template <class C, Scores = C::kScores>
struct ValueSlot {
  SharedTile<C::kKeys, C::kDv> rows;
};

template <class C>
struct ValueSlot<C, Scores::biased> {
  SharedTile<C::kKeys, C::kDv> rows;
  SharedTile<kSlabRows, C::kKeys> bias[C::kSlabs];
};

template <class C>
struct Storage {
  SharedTile<kSlabRows, C::kD> queries[C::kQueryStages][C::kSlabs];
  SharedTile<C::kKeys, C::kD> keys[C::kKeyStages];
  ValueSlot<C> values[C::kKeyStages];
  /// A tile of no blocks ends the work.
  Tile tiles[kTileStages];

  Ring<C::kQueryStages> query_rings[C::kSlabs];
  Ring<C::kKeyStages> key_ring;
  Ring<C::kKeyStages> value_ring;
  Ring<kTileStages> tile_ring;
  /// The key loader is near the end of its tile. Drawing a job sooner would upset the balance.
  Barrier tile_wanted;
  /// A block of values that runs past its sequence has landed, and can be cleaned.
  Barrier tail_landed;

  FOVEAL_DEVICE void init() {
    constexpr int kConsumerWarps = C::kSlabs * kWarpgroupWarps;
    for (auto& ring : query_rings) ring.init(kWarpgroupWarps);
    key_ring.init(kConsumerWarps);
    value_ring.init(kConsumerWarps);
    tile_ring.init(kConsumerWarps + 3);
    tile_wanted.init(1);
    tail_landed.init(1);
    fence_async_proxy();
  }

  /// The blocks of the tile at a cursor, once it is there.
  FOVEAL_DEVICE int await_tile(Cursor<kTileStages> at) {
    tile_ring.await_full(at);
    return uniform(tiles[at.stage].blocks);
  }
  FOVEAL_DEVICE void release_tile(Cursor<kTileStages>& at) {
    __syncwarp();
    tile_ring.release(at);
  }
};

}  // namespace foveal::cuda::sm90
