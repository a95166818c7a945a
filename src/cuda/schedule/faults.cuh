// How kernels report values in index arrays that are out of range.
#pragma once

#include "core/faults.hpp"
#include "cuda/ptx/ptx.cuh"

namespace foveal::cuda {

/// `flag` is the device's `fault_flag`.
FOVEAL_DEVICE void report(const Fault& fault, FaultCode* flag) {
  if (fault) *static_cast<volatile FaultCode*>(flag) = fault.code();
}

/// Reports an entry of `indices` or `extra.indices` that names none of `keys` keys.
FOVEAL_DEVICE void report_if_bad_index(FaultKind kind, int sequence, int key, int keys,
                                       FaultCode* flag) {
  if (is_bad_index(key, keys)) report({kind, sequence}, flag);
}

/// Shares out a batch's sequences among `warps` warps, of which this is number `warp`, and reports
/// what `find(sequence, searcher)` finds. A long page table is searched by several warps.
template <class Find>
FOVEAL_DEVICE void search_sequences(int batch, int warp, int warps, FaultCode* flag, Find find) {
  const int warps_each = max(warps / max(batch, 1), 1);
  const Searcher searcher{warp % warps_each * kWarpSize + lane_index(), warps_each * kWarpSize};
#pragma unroll 1
  for (int index = warp / warps_each; index < batch; index += warps) {
    report(find(index, searcher), flag);
  }
  __syncwarp();
}

/// For warps that have run out of tiles to draw, and so hold nothing up. Listed keys are checked
/// where they are read.
FOVEAL_DEVICE void report_layout_faults(const Problem& p, int warp, int warps, FaultCode* flag) {
  if (!p.is_ragged()) return;
  await_previous_kernel();
  search_sequences(p.batch, warp, warps, flag, [&](int index, Searcher searcher) {
    return find_layout_fault(p, index, searcher);
  });
}

}  // namespace foveal::cuda
