// Blackwell's tensor memory and tensor cores, and the synchronization around them, one function
// each. A whole, converged warp calls each of them. tests/sm100/model has a twin of this file,
// which does the same in software.
#pragma once

#include "cuda/ptx/fragment.cuh"
#include "cuda/tma/async.cuh"

namespace foveal::cuda::sm100 {

inline constexpr int kArchitecture = 100;

/// Where an allocation's address arrives. It has to come first in shared memory.
struct Mailbox {
  uint32_t address;
};

/// A block's columns of tensor memory: a power of two, from 32 to 512.
class TensorMemory {
 public:
  FOVEAL_DEVICE TensorMemory(Mailbox& mailbox, int columns)
      : mailbox_(mailbox), columns_(columns) {}

  /// One warp calls this, and `release` later. The block can allocate nothing further.
  FOVEAL_DEVICE void allocate() {
    asm volatile(
        "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;"
        " tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::"r"(
            shared_address(&mailbox_)),
        "r"(columns_)
        : "memory");
  }
  FOVEAL_DEVICE void release() {
    asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(address()),
                 "r"(columns_)
                 : "memory");
  }
  /// Other warps may ask only after a `sync_block`.
  FOVEAL_DEVICE uint32_t address() const { return uniform(static_cast<int>(mailbox_.address)); }

 private:
  Mailbox& mailbox_;
  int columns_;
};

/// These two bracket a hand-over of tensor memory from one warp to another.
FOVEAL_DEVICE void fence_before_sync() {
  asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory");
}
FOVEAL_DEVICE void fence_after_sync() {
  asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory");
}

FOVEAL_DEVICE void await(Barrier& barrier, uint32_t parity) { barrier.wait(parity); }

/// One arrival for the warp.
FOVEAL_DEVICE void arrive(Barrier& barrier) {
  __syncwarp();
  if (elected()) barrier.arrive();
}

FOVEAL_DEVICE void sync_block() { __syncthreads(); }

#define FOVEAL_FOUR(KIND, x, n) KIND(x[n]), KIND(x[n + 1]), KIND(x[n + 2]), KIND(x[n + 3])
#define FOVEAL_SIXTEEN(KIND, x, n)                                                   \
  FOVEAL_FOUR(KIND, x, n), FOVEAL_FOUR(KIND, x, n + 4), FOVEAL_FOUR(KIND, x, n + 8), \
      FOVEAL_FOUR(KIND, x, n + 12)
#define FOVEAL_FIRST_SIXTEEN "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FOVEAL_NEXT_SIXTEEN \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"

/// Starts to read 16 lanes by 64 columns. The shape 16x256b is a `Fragment`'s own layout.
FOVEAL_DEVICE void start_load(Fragment<64>& to, uint32_t address) {
  asm volatile("tcgen05.ld.sync.aligned.16x256b.x8.b32 {" FOVEAL_FIRST_SIXTEEN
               ", " FOVEAL_NEXT_SIXTEEN "}, [%32];"
               : FOVEAL_SIXTEEN("=f", to.values, 0), FOVEAL_SIXTEEN("=f", to.values, 16)
               : "r"(address)
               : "memory");
}

FOVEAL_DEVICE void start_store(const Fragment<64>& from, uint32_t address) {
  asm volatile("tcgen05.st.sync.aligned.16x256b.x8.b32 [%32], {" FOVEAL_FIRST_SIXTEEN
               ", " FOVEAL_NEXT_SIXTEEN "};" ::FOVEAL_SIXTEEN("f", from.values, 0),
               FOVEAL_SIXTEEN("f", from.values, 16), "r"(address)
               : "memory");
}

/// Starts to write 64 columns of an `Operand` to 32. The shape 16x128b is its own layout.
FOVEAL_DEVICE void start_store(const uint32_t* pairs, uint32_t address) {
  asm volatile("tcgen05.st.sync.aligned.16x128b.x8.b32 [%16], {" FOVEAL_FIRST_SIXTEEN
               "};" ::FOVEAL_SIXTEEN("r", pairs, 0),
               "r"(address)
               : "memory");
}

#undef FOVEAL_FOUR
#undef FOVEAL_SIXTEEN
#undef FOVEAL_FIRST_SIXTEEN
#undef FOVEAL_NEXT_SIXTEEN

/// Waits for the warp's loads, which fill `loaded`. No use of it can be moved before this.
template <int Columns>
FOVEAL_DEVICE void await_loads(Fragment<Columns>& loaded) {
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
  loaded.for_each([](int, int, float& x) { asm volatile("" : "+f"(x)); });
}

FOVEAL_DEVICE void await_stores() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

// One lane issues these. It is the same each time, as `commit` needs.
#define FOVEAL_ELECTED(INSTRUCTION) \
  "{ .reg .pred one, adds; elect.sync _|one, 0xFFFFFFFF; " INSTRUCTION " }"
#define FOVEAL_PRODUCT(LEFT)     \
  FOVEAL_ELECTED(                \
      "setp.ne.b32 adds, %4, 0;" \
      " @one tcgen05.mma.cta_group::1.kind::f16 [%0], " LEFT ", %2, %3, adds;")

/// Starts `sum = left * right`, or with `adds` `sum += left * right`, from shared memory.
FOVEAL_DEVICE void start_product(uint32_t sum, uint64_t left, uint64_t right, uint32_t instruction,
                                 bool adds) {
  asm volatile(FOVEAL_PRODUCT("%1")::"r"(sum), "l"(left), "l"(right), "r"(instruction),
               "r"(adds ? 1 : 0)
               : "memory");
}

/// The same with the left operand in tensor memory.
FOVEAL_DEVICE void start_product(uint32_t sum, uint32_t left, uint64_t right, uint32_t instruction,
                                 bool adds) {
  asm volatile(FOVEAL_PRODUCT("[%1]")::"r"(sum), "r"(left), "l"(right), "r"(instruction),
               "r"(adds ? 1 : 0)
               : "memory");
}

/// Arrives once all products that this warp has started are complete.
FOVEAL_DEVICE void commit(Barrier& barrier) {
  asm volatile(
      FOVEAL_ELECTED(
          "@one tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];")::
          "r"(barrier.address())
      : "memory");
}

#undef FOVEAL_ELECTED
#undef FOVEAL_PRODUCT

}  // namespace foveal::cuda::sm100
