// The life of a block under the model: its machine, its columns and its barriers.
#pragma once

#include "products.cuh"

namespace foveal::model {

/// More than a GPU has multiprocessors, each of which holds one block.
inline constexpr int kMachines = 160;
static __device__ Machine machines[kMachines];

static __device__ __noinline__ void begin_block() {
  Mailbox& box = mailbox();
  if (lane_index() == 0) {
    uint32_t index = blockIdx.x;
    while (atomicExch(&machines[index % kMachines].is_taken, 1) != 0) ++index;
    __threadfence();
    box = {.machine = &machines[index % kMachines], .first_column = kColumns, .issuing_warp = -1};
  }
  __syncwarp();
  auto* records = reinterpret_cast<uint4*>(&machine().records);
  static_assert(sizeof(Machine::Records) % sizeof(uint4) == 0);
  for (int n = lane_index(); n < sizeof(Machine::Records) / sizeof(uint4); n += kWarpSize)
    records[n] = {};
}

FOVEAL_DEVICE void end_block() {
  __threadfence();
  atomicExch(&machine().is_taken, 0);
}

/// Gives the last columns, so that a kernel has to heed the address.
FOVEAL_DEVICE void allocate(int columns) {
  Mailbox& box = mailbox();
  require(columns >= 32 && columns <= kColumns && (columns & (columns - 1)) == 0,
          "an allocation that is no power of two from 32 to 512", columns);
  require(box.first_column == kColumns, "an allocation after the permit is given up");
  __syncwarp();
  box.first_column = kColumns - columns;
  box.columns = columns;
  __syncwarp();
}

inline __device__ __noinline__ void release() {
  Mailbox& box = mailbox();
  const auto require_idle = [](const Patch& patch, uint32_t address) {
    require_after_access(patch, address);
    require(max(patch.summed, patch.multiplied) <= this_warp().ordered.of[kProducts],
            "a release of columns that a product may still use", address);
  };
  for_each_patch({0, box.first_column}, kLanes / Patch::kHeight, Patch::kHeight, box.columns,
                 require_idle);
  box.columns = 0;
}

FOVEAL_DEVICE uint32_t offset_of(uint32_t barrier) {
  const uint32_t offset = barrier - cuda::shared_address(&mailbox());
  require(offset < kBarrierBytes, "a barrier beyond the model's table", offset);
  return offset;
}

FOVEAL_DEVICE Clock& clock_of(uint32_t barrier) {
  return machine().records.barriers[offset_of(barrier) / 8];
}

FOVEAL_DEVICE bool has_ended(uint32_t barrier, uint32_t parity) {
  uint32_t ended = 0;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
      : "=r"(ended)
      : "r"(barrier), "r"(parity)
      : "memory");
  return __all_sync(kWholeWarp, ended != 0);
}

/// Gives up once the block has stopped committing.
inline __device__ __noinline__ void await(uint32_t barrier, uint32_t parity, int line) {
  const volatile uint32_t& commits = mailbox().commits;
  Wait& wait = mailbox().waits[warp_number()];
  __syncwarp();
  wait = {line, static_cast<uint16_t>(offset_of(barrier)), static_cast<uint16_t>(parity)};
  uint32_t seen = commits;
  for (int tries = 0; !has_ended(barrier, parity); ++tries) {
    if (commits != seen) seen = commits, tries = 0;
    pause(tries < kMostTries, "a wait that does not end", line);
  }
  wait.line = 0;
  merge(this_warp().heard, clock_of(barrier));
}

/// A commit fences like `fence_before_sync`. Its own warp learns of it only through the barrier.
inline __device__ __noinline__ void commit(Clock& barrier) {
  require_issuing_warp();
  run_chain();
  merge(this_warp().heard, this_warp().ordered);
  if (lane_index() == 0) atomicMax_block(&barrier.of[kProducts], ++mailbox().commits);
  tell(barrier, this_warp().heard);
}

}  // namespace foveal::model
