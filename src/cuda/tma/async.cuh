// Hopper's barriers, bulk copies and register hand-over, one function each.
#pragma once

#include <cuda.h>

#include "cuda/ptx/ptx.cuh"

namespace foveal::cuda {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;

/// True in one lane of a converged warp.
FOVEAL_DEVICE bool elected() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen != 0;
}

/// An mbarrier in shared memory. A phase ends when all have arrived and all expected bytes landed.
class Barrier {
 public:
  FOVEAL_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  FOVEAL_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  /// Arrives at this barrier's twin in a block of the cluster.
  FOVEAL_DEVICE void arrive_in_block(int rank) {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        " mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
        "r"(rank)
        : "memory");
  }
  /// Arrives once this thread's `copy_piece`s have landed.
  FOVEAL_DEVICE void arrive_after_pieces() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }
  /// Keeps the phase open until this thread's `copy_piece`s have landed. It counts as no arrival.
  FOVEAL_DEVICE void expect_pieces() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(address()) : "memory");
  }
  FOVEAL_DEVICE void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }
  FOVEAL_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }
  /// Returns once the phase of this parity has ended.
  FOVEAL_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
  FOVEAL_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

/// Orders this thread's writes to shared memory before TMA's and wgmma's accesses.
FOVEAL_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// The TMA coordinates of a box in a [outer, token, head, channel] tensor. Out of bounds reads as
/// zero.
struct BoxCoord {
  int outer;
  int token;
  int head;
  int channel = 0;
};

/// Tells L2 that nobody will read these bytes again, so that they do not push out others.
FOVEAL_DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

#define FOVEAL_COPY_BOX(MODIFIERS, OPERANDS, ...)                                             \
  asm volatile(                                                                               \
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes" MODIFIERS \
      " [%0], [%1, {%2, %3, %4, %5}], [%6]" OPERANDS ";" ::"r"(shared_address(to)),           \
      "l"(&map), "r"(at.channel), "r"(at.head), "r"(at.token), "r"(at.outer),                 \
      "r"(landed.address())__VA_OPT__(, ) __VA_ARGS__                                         \
      : "memory")

FOVEAL_DEVICE void copy_box(void* to, const CUtensorMap& map, BoxCoord at, Barrier& landed,
                            bool is_read_once = false) {
  if (is_read_once) {
    FOVEAL_COPY_BOX(".L2::cache_hint", ", %7", "l"(evict_first()));
  } else {
    FOVEAL_COPY_BOX("", "");
  }
}

/// Copies a box to the same place in the first `blocks` blocks of the cluster.
FOVEAL_DEVICE void multicast_box(void* to, const CUtensorMap& map, BoxCoord at, Barrier& landed,
                                 int blocks) {
  FOVEAL_COPY_BOX(".multicast::cluster", ", %7", "h"(static_cast<uint16_t>((1 << blocks) - 1)));
}

#undef FOVEAL_COPY_BOX

FOVEAL_DEVICE void store_box(const void* from, const CUtensorMap& map, BoxCoord at) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(
          shared_address(from)),
      "l"(&map), "r"(at.channel), "r"(at.head), "r"(at.token), "r"(at.outer)
      : "memory");
}

/// Waits until this thread's stores have read their shared memory.
FOVEAL_DEVICE void await_stores_read() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/// The reverse of `load_matrices`.
FOVEAL_DEVICE void store_matrices(uint32_t row_address, const uint32_t (&from)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
      : "memory");
}

/// The reverse of `load_transposed`.
FOVEAL_DEVICE void store_transposed(uint32_t row_address, const uint32_t* from) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
      : "memory");
}

FOVEAL_DEVICE void prefetch_box(const CUtensorMap& map, BoxCoord at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.channel), "r"(at.head), "r"(at.token), "r"(at.outer));
}

FOVEAL_DEVICE void prefetch_box_to_read_once(const CUtensorMap& map, BoxCoord at) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(
          &map),
      "r"(at.channel), "r"(at.head), "r"(at.token), "r"(at.outer), "l"(evict_first()));
}

FOVEAL_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

/// Starts a copy of 16 bytes, or writes zeros if they do not exist.
FOVEAL_DEVICE void copy_piece(uint32_t to, uint64_t from, bool exists) {
  asm volatile(
      "{ .reg .pred blank; setp.eq.b32 blank, %2, 0;"
      " cp.async.cg.shared.global [%0], [%1], 16, blank; }" ::"r"(to),
      "l"(from), "r"(static_cast<int>(exists))
      : "memory");
}

FOVEAL_DEVICE int rank_in_cluster() { return static_cast<int>(__clusterRelativeBlockRank()); }

/// Every thread calls these two. After them, the barriers that any block had set up can be used.
FOVEAL_DEVICE void arrive_in_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}
FOVEAL_DEVICE void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

template <int Threads>
FOVEAL_DEVICE void sync_named(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}

template <int Threads>
FOVEAL_DEVICE void arrive_named(int barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(Threads) : "memory");
}

template <int Registers>
FOVEAL_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
FOVEAL_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace foveal::cuda
