// The model's state: tensor memory in global memory, and what each warp may take to be complete.
// Order is judged from the kernel's fences, waits and barriers alone, never from the timing, so a
// race fails on every run.
#pragma once

#include <cstdio>

#include "cuda/ptx/ptx.cuh"
#include "layouts.hpp"

namespace foveal::model {

using cuda::kWarpSize;
using cuda::kWholeWarp;
using cuda::lane_index;

inline constexpr int kLanes = 128;
inline constexpr int kColumns = 512;
inline constexpr int kMostWarps = 16;
/// Barriers have to lie in this much of the start of shared memory.
inline constexpr int kBarrierBytes = 3072;

/// The streams of asynchronous operations: each warp's loads, its stores, and the products.
inline constexpr int kProducts = 2 * kMostWarps;
inline constexpr int kStreams = kProducts + 1;
enum class Access { load, store };

/// How far each stream is complete. Loads and stores are counted, and products by their commits.
struct Clock {
  uint32_t of[kStreams];
};

struct Warp {
  uint32_t started[2];  ///< By `Access`.
  /// What barriers have told the warp, and what it tells them.
  Clock heard;
  /// What precedes the warp's tcgen05 operations. The fences copy one clock into the other.
  Clock ordered;
};

/// The last uses of 16 lanes by 8 columns.
struct Patch {
  static constexpr int kHeight = 16;
  static constexpr int kWidth = 8;

  /// The last load or store, and its number in that stream.
  uint32_t stream;
  uint32_t access;
  /// The commits that cover the last products to write and to read it.
  uint32_t summed;
  uint32_t multiplied;
  /// The address and the instruction of the product that wrote it.
  uint32_t sum;
  uint32_t instruction;
  uint32_t is_written;
};

/// One block's.
struct Machine {
  struct Records {
    Patch patches[kLanes / Patch::kHeight][kColumns / Patch::kWidth];
    Warp warps[kMostWarps];
    /// By address. The first bytes are the mailbox, so the first clock is `sync_block`'s.
    Clock barriers[kBarrierBytes / 8];
  };

  alignas(16) uint32_t cells[kLanes * kColumns];
  alignas(16) Records records;
  int is_taken;

  FOVEAL_DEVICE uint32_t& operator[](Cell cell) {
    return cells[cell.lane * kColumns + cell.column];
  }
};

/// Started products that add to one sum. They run as late as they can, and together.
struct Chain {
  static constexpr int kMostSteps = 16;

  uint32_t sum;
  Instruction instruction;
  bool adds;
  bool left_is_in_tensor_memory;
  int steps;
  uint64_t left[kMostSteps];
  Matrix right[kMostSteps];
};

struct Wait {
  int line;  ///< Zero while the warp does not wait.
  uint16_t barrier;
  uint16_t parity;
};

/// The part that is in shared memory, where the real mailbox has only the address.
struct Mailbox {
  Machine* machine;
  int first_column;
  int columns;
  int issuing_warp;
  uint32_t commits;
  Chain chain;
  Wait waits[kMostWarps];
  /// The lanes of each warp that have come to a collective apart from the others.
  uint32_t stragglers[kMostWarps];
};

FOVEAL_DEVICE Mailbox& mailbox() {
  extern __shared__ __align__(1024) std::byte model_memory[];
  return *reinterpret_cast<Mailbox*>(model_memory);
}
FOVEAL_DEVICE Machine& machine() { return *mailbox().machine; }
FOVEAL_DEVICE int warp_number() { return static_cast<int>(threadIdx.x) / kWarpSize; }
FOVEAL_DEVICE Warp& this_warp() { return machine().records.warps[warp_number()]; }
FOVEAL_DEVICE int stream_of(Access access) { return 2 * warp_number() + static_cast<int>(access); }

/// Says which rule is broken and who waits for what, and ends the kernel with an error.
[[noreturn]] inline __device__ __noinline__ void fail(const char* rule, uint64_t detail) {
  static int has_spoken = 0;
  if (atomicExch(&has_spoken, 1) == 0) {
    printf("tcgen05 model: block %d warp %d: %s (0x%llx)\n", blockIdx.x, warp_number(), rule,
           static_cast<unsigned long long>(detail));
    for (int warp = 0; warp * kWarpSize < blockDim.x; ++warp) {
      const Wait wait = mailbox().waits[warp];
      if (wait.line == 0) continue;
      printf("  warp %d waits in line %d for parity %d of the barrier at byte %d\n", warp,
             wait.line, wait.parity, wait.barrier);
    }
    __threadfence_system();
    atomicExch(&has_spoken, 2);
  }
  while (atomicAdd(&has_spoken, 0) != 2) __nanosleep(1000);
  __trap();
  __builtin_unreachable();
}

FOVEAL_DEVICE void require(bool holds, const char* rule, uint64_t detail = 0) {
  if (!holds) fail(rule, detail);
}

/// Waits count their tries, since a clock runs on while the GPU is shared.
inline constexpr int kMostTries = 1 << 20;
/// Fewer, so that a divergent warp speaks before those that wait for it.
inline constexpr int kMostTriesToRejoin = kMostTries / 8;

FOVEAL_DEVICE void pause(bool has_patience, const char* rule, int line) {
  require(has_patience, rule, line);
  __nanosleep(200);
}

/// All lanes have to come here, with the same operand. The compiler decides when lanes rejoin, so
/// those that are apart may wait for each other.
inline __device__ __noinline__ void require_whole_warp(uint64_t operand = 0,
                                                       int line = __builtin_LINE()) {
  if (__activemask() != kWholeWarp) {
    uint32_t* stragglers = &mailbox().stragglers[warp_number()];
    atomicAdd(stragglers, 1);
    for (int tries = 0; atomicAdd(stragglers, 0) % kWarpSize != 0; ++tries) {
      pause(tries < kMostTriesToRejoin, "a divergent collective", line);
    }
  }
  int is_uniform = 0;
  __match_all_sync(kWholeWarp, line, &is_uniform);
  require(is_uniform != 0, "a divergent collective", line);
  __match_all_sync(kWholeWarp, operand, &is_uniform);
  require(is_uniform != 0, "a collective whose lanes have different operands", operand);
}

inline __device__ __noinline__ void merge(Clock& into, const volatile Clock& from) {
  for (int stream = lane_index(); stream < kStreams; stream += kWarpSize) {
    into.of[stream] = max(into.of[stream], from.of[stream]);
  }
  __syncwarp();
}

/// Several warps may tell one barrier at once.
inline __device__ __noinline__ void tell(Clock& barrier, const Clock& from) {
  for (int stream = lane_index(); stream < kStreams; stream += kWarpSize) {
    atomicMax_block(&barrier.of[stream], from.of[stream]);
  }
  __threadfence_block();
  __syncwarp();
}

/// The lanes share out the patches of `height` strips of 16 lanes, `step` lanes apart.
template <class Visit>
FOVEAL_DEVICE void for_each_patch(Cell first, int height, int step, int columns, Visit visit) {
  const Mailbox& box = mailbox();
  require(
      first.column >= box.first_column && first.column + columns <= box.first_column + box.columns,
      "use of unallocated columns", first.column);
  require(first.lane % Patch::kHeight == 0 && first.column % Patch::kWidth == 0,
          "an address that is not aligned to 16 lanes and 8 columns",
          first.lane << 16 | first.column);
  const int width = columns / Patch::kWidth;
  for (int n = lane_index(); n < height * width; n += kWarpSize) {
    const int lane = first.lane + n / width * step;
    const int column = first.column + n % width * Patch::kWidth;
    visit(machine().records.patches[lane / Patch::kHeight][column / Patch::kWidth],
          lane << 16 | column);
  }
  __syncwarp();
}

FOVEAL_DEVICE void require_after_access(const Patch& patch, uint32_t address) {
  require(patch.access <= this_warp().ordered.of[patch.stream],
          patch.stream % 2 == 0 ? "use of columns before their load is awaited and handed over"
                                : "use of columns before their store is awaited and handed over",
          address);
}

FOVEAL_DEVICE void require_after_sum(const Patch& patch, uint32_t address) {
  require(patch.summed <= this_warp().ordered.of[kProducts],
          "use of a product's result before its commit is awaited", address);
}

/// Checks and records a load or a store of 16 lanes.
inline __device__ __noinline__ void note_access(Access access, Cell first, int columns) {
  require(first.lane / kWarpSize == warp_number() % 4, "a lane outside the warp's quarter",
          first.lane);
  Warp& warp = this_warp();
  const uint32_t number = warp.started[static_cast<int>(access)] + 1;
  for_each_patch(first, 1, 0, columns, [&](Patch& kept, uint32_t address) {
    const Patch patch = kept;
    require_after_sum(patch, address);
    require_after_access(patch, address);
    if (access == Access::load) {
      require(patch.is_written != 0, "a load of columns that nothing has written", address);
    } else {
      require(patch.multiplied <= warp.ordered.of[kProducts],
              "a store to columns that a product may still read", address);
    }
    kept.stream = stream_of(access);
    kept.access = number;
    kept.is_written = 1;
  });
  warp.started[static_cast<int>(access)] = number;
  __syncwarp();
}

FOVEAL_DEVICE void complete(Access access) {
  this_warp().ordered.of[stream_of(access)] = this_warp().started[static_cast<int>(access)];
  __syncwarp();
}

}  // namespace foveal::model
