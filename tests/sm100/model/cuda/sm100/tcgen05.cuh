// The twin of src/cuda/sm100/tcgen05.cuh for Hopper. With this folder first on the include path,
// the Blackwell kernel's own source runs on an H100's warps, barriers and TMA.
#pragma once

#include "blocks.cuh"
#include "cuda/tma/async.cuh"

namespace foveal::cuda::sm100 {

using model::Mailbox;
inline constexpr int kArchitecture = 90;

class TensorMemory {
 public:
  FOVEAL_DEVICE TensorMemory(Mailbox& mailbox, int columns) : columns_(columns) {
    model::require(&mailbox == &model::mailbox(), "a mailbox that is not first in shared memory");
    // Before the kernel's first barrier, the model needs one of its own.
    if (threadIdx.x < kWarpSize) model::begin_block();
    __syncthreads();
  }
  FOVEAL_DEVICE ~TensorMemory() {
    model::require(!is_held_, "a block that ends without releasing its columns");
    __syncthreads();
    if (threadIdx.x == 0) model::end_block();
  }

  FOVEAL_DEVICE void allocate() {
    model::require_whole_warp(columns_);
    model::allocate(columns_);
    is_held_ = true;
  }
  FOVEAL_DEVICE void release() {
    model::require_whole_warp();
    model::require(is_held_, "a release by a warp that has not allocated");
    model::release();
    is_held_ = false;
  }
  FOVEAL_DEVICE uint32_t address() const { return uniform(model::mailbox().first_column); }

 private:
  int columns_;
  bool is_held_ = false;
};

FOVEAL_DEVICE void fence_before_sync() {
  model::require_whole_warp();
  model::merge(model::this_warp().heard, model::this_warp().ordered);
}

FOVEAL_DEVICE void fence_after_sync() {
  model::require_whole_warp();
  model::merge(model::this_warp().ordered, model::this_warp().heard);
}

FOVEAL_DEVICE void await(Barrier& barrier, uint32_t parity, int line = __builtin_LINE()) {
  model::await(barrier.address(), parity, line);
}

FOVEAL_DEVICE void arrive(Barrier& barrier) {
  __syncwarp();
  model::tell(model::clock_of(barrier.address()), model::this_warp().heard);
  if (elected()) barrier.arrive();
  __syncwarp();
}

FOVEAL_DEVICE void sync_block() {
  model::Clock& clock = model::machine().records.barriers[0];
  model::tell(clock, model::this_warp().heard);
  __syncthreads();
  model::merge(model::this_warp().heard, clock);
}

/// Until `await_loads` each register holds a NaN, whose last 16 bits name its cell.
inline constexpr uint32_t kAwaited = 0x7FC00000;

FOVEAL_DEVICE void start_load(Fragment<64>& to, uint32_t address) {
  model::require_whole_warp(address);
  model::note_access(model::Access::load, model::Cell::at(address), 64);
  FOVEAL_UNROLL
  for (int i = 0; i < 32; ++i) {
    const model::Cell cell = model::Cell::at(address) + model::cell_of_16x256b(lane_index(), i);
    to.values[i] = __uint_as_float(kAwaited + cell.lane * model::kColumns + cell.column);
  }
}

template <int Columns>
FOVEAL_DEVICE void await_loads(Fragment<Columns>& loaded) {
  model::require_whole_warp();
  const uint32_t* cells = model::machine().cells;
  uint32_t changes = 0;
  loaded.for_each([&](int, int, float& x) {
    changes |= __float_as_uint(x) ^ kAwaited;
    x = __uint_as_float(cells[__float_as_uint(x) & 0xFFFF]);
  });
  model::require(changes >> 16 == 0, "use of a load's registers before it is awaited");
  model::complete(model::Access::load);
}

FOVEAL_DEVICE void start_store(const Fragment<64>& from, uint32_t address) {
  model::require_whole_warp(address);
  model::note_access(model::Access::store, model::Cell::at(address), 64);
  model::Machine& machine = model::machine();
  FOVEAL_UNROLL
  for (int i = 0; i < 32; ++i) {
    machine[model::Cell::at(address) + model::cell_of_16x256b(lane_index(), i)] =
        __float_as_uint(from.values[i]);
  }
}

FOVEAL_DEVICE void start_store(const uint32_t* pairs, uint32_t address) {
  model::require_whole_warp(address);
  model::note_access(model::Access::store, model::Cell::at(address), 32);
  model::Machine& machine = model::machine();
  FOVEAL_UNROLL
  for (int i = 0; i < 16; ++i) {
    machine[model::Cell::at(address) + model::cell_of_16x128b(lane_index(), i)] = pairs[i];
  }
}

FOVEAL_DEVICE void await_stores() {
  model::require_whole_warp();
  model::complete(model::Access::store);
}

FOVEAL_DEVICE void start_product(uint32_t sum, uint64_t left, uint64_t right, uint32_t instruction,
                                 bool adds) {
  model::require_whole_warp(left + right + sum);
  model::start_product(sum, left, false, {right}, {instruction}, adds);
}

FOVEAL_DEVICE void start_product(uint32_t sum, uint32_t left, uint64_t right, uint32_t instruction,
                                 bool adds) {
  model::require_whole_warp(left + right + sum);
  model::start_product(sum, left, true, {right}, {instruction}, adds);
}

FOVEAL_DEVICE void commit(Barrier& barrier) {
  model::require_whole_warp(barrier.address());
  model::commit(model::clock_of(barrier.address()));
  if (elected()) barrier.arrive();
  __syncwarp();
}

}  // namespace foveal::cuda::sm100
