// What Hopper's backward kernels share: one warp finds the steps, and the warps that load, multiply
// and store follow it through a queue.
#pragma once

#include "cuda/backward/patch.cuh"
#include "cuda/backward/sm90/kernels.hpp"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/tma/rings.cuh"

namespace foveal::cuda::backward::sm90 {

using namespace cuda::sm90;

inline constexpr int kConsumerWarps = 2 * kWarpgroupWarps;
inline constexpr int kThreads = 3 * kWarpgroupThreads;

/// Divides a multiprocessor's registers between the first warpgroup and the two consumers.
template <int ProducerRegisters = 40>
struct Registers {
  FOVEAL_DEVICE static void for_producers() { shrink_registers<ProducerRegisters>(); }
  FOVEAL_DEVICE static void for_consumers() { grow_registers<(504 - ProducerRegisters) / 2>(); }
};

struct Work {
  Tile tile;
  Step step;
  bool is_end;
};

inline constexpr int kWorkStages = 8;
using WorkCursor = Cursor<kWorkStages>;

struct WorkQueue {
  Work slots[kWorkStages];
  Ring<kWorkStages> ring;
  /// The one that is being walked.
  Tile tile;

  FOVEAL_DEVICE void publish(WorkCursor& at, const Tile& owner, const Step& step,
                             bool is_end = false) {
    ring.await_empty(at);
    if (elected()) {
      slots[at.stage] = {owner, step, is_end};
      ring.full[at.stage].arrive();
    }
    at.advance();
  }
  FOVEAL_DEVICE void publish_end(WorkCursor& at) { publish(at, tile, {}, true); }

  /// Publishes the steps of a ticket's tile, if it has any.
  template <Axis Own, int Queries, int Keys>
  FOVEAL_DEVICE void publish_tile(WorkCursor& at, const Job& job, int ticket) {
    __syncwarp();
    tile = tile_of<Own == Axis::queries>(job, ticket);
    __syncwarp();
    if (tile.first_token >= (Own == Axis::keys ? tile.sequence.keys : tile.sequence.queries))
      return;
    for (Walk<Own, Queries, Keys> walk(job, tile); walk;) publish(at, tile, walk.take());
  }

  /// Returns once no more than `steps` of those published are unfinished.
  FOVEAL_DEVICE void await_fewer(WorkCursor at, int steps) {
    for (int n = steps + 1; n < kWorkStages; ++n) at.advance();
    ring.await_empty(at);
  }

  /// Null after the last.
  FOVEAL_DEVICE const Work* await(WorkCursor at) {
    ring.await_full(at);
    return uniform(slots[at.stage].is_end) ? nullptr : &slots[at.stage];
  }
  FOVEAL_DEVICE void release(WorkCursor& at) {
    __syncwarp();
    ring.release(at);
  }
};

FOVEAL_DEVICE BoxCoord query_coord(const Problem& p, const Work& work, int channel = 0) {
  const Slot slot = query_slot(p, work.tile.sequence, work.step.first_query);
  return {slot.outer, slot.token, work.step.head, channel};
}

FOVEAL_DEVICE BoxCoord key_coord(const Problem& p, const Work& work, int kv_head, int channel = 0) {
  const Slot slot = unpaged_slot(p, work.tile.sequence, work.step.first_key);
  return {slot.outer, slot.token, kv_head, channel};
}

/// Fills a tile of any height.
template <int Tokens, int Channels>
FOVEAL_DEVICE void copy_tile(SharedTile<Tokens, Channels>& to, const CUtensorMap& map, BoxCoord at,
                             Barrier& landed) {
  FOVEAL_UNROLL
  for (int row = 0; row < Tokens; row += kSlabRows, at.token += kSlabRows) {
    copy_rows(to, row, map, at, landed);
  }
}

/// Fills a tile of 64 rows for each warpgroup.
template <int Count, int Channels>
FOVEAL_DEVICE void copy_slabs(SharedTile<kSlabRows, Channels> (&to)[Count], const CUtensorMap& map,
                              BoxCoord at, Barrier& landed) {
  FOVEAL_UNROLL
  for (int n = 0; n < Count; ++n, at.token += kSlabRows) copy_rows(to[n], 0, map, at, landed);
}

/// The copy engine without a tensor map, for arrays that are contiguous on both sides.
template <class Array>
FOVEAL_DEVICE void copy_in(Array& to, const void* from, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(&to)),
      "l"(from), "n"(sizeof(Array)), "r"(landed.address())
      : "memory");
}

}  // namespace foveal::cuda::backward::sm90
