// Queues in shared memory between warps with different jobs.
#pragma once

#include "cuda/schedule/tiles.cuh"
#include "cuda/tma/async.cuh"

namespace foveal::cuda {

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

/// The barriers of a ring. Whole warps read, and each gives a slot back by itself.
template <int Stages>
struct Ring {
  Barrier full[Stages];
  Barrier empty[Stages];

  FOVEAL_DEVICE void init(int reading_warps, int writers = 1) {
    for (int stage = 0; stage < Stages; ++stage) {
      full[stage].init(writers);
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

/// The tiles that a block works on, from the warp that draws them to all others.
struct TileQueue {
  /// A tile of no blocks ends the work.
  Tile tiles[kTileStages];
  Ring<kTileStages> tile_ring;

  FOVEAL_DEVICE void publish_tile(Cursor<kTileStages> at, const Tile& tile) {
    tile_ring.await_empty(at);
    if (elected()) {
      tiles[at.stage] = tile;
      tile_ring.full[at.stage].arrive();
    }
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

}  // namespace foveal::cuda
