// Makes a `BlockMask`. A warp takes a row of blocks, or a block.
#include "core/block_mask_problem.hpp"
#include "cuda/ops/operations.hpp"
#include "cuda/ops/row_kernel.cuh"
#include "cuda/runtime/faults.hpp"
#include "cuda/schedule/faults.cuh"

namespace foveal::cuda {
namespace {

struct Arguments {
  BlockMaskProblem problem;
  FaultCode* fault_flag;
};

__global__ void __launch_bounds__(kRowThreads)
    block_mask_kernel(const __grid_constant__ Arguments args) {
  using Pass = BlockMaskProblem::Pass;
  const BlockMaskProblem& p = args.problem;
  const Searcher lane{lane_index(), kWarpSize};
  await_previous_kernel();
  for (int64_t item = row_warp(); item < p.items(); item += row_warps()) {
    const BlockMaskProblem::Place at = p.place_of(item);
    if (p.pass == Pass::list) {
      p.clear_row(at, lane);
      __syncwarp();
      const auto show = [&](BlockMaskProblem::Place block) { p.set(block, Cover::full); };
      report(p.for_each_listed(at, lane, show), args.fault_flag);
    } else if (p.pass == Pass::sort) {
      const auto found = static_cast<uint32_t>(p.sort_block(at, lane));
      const auto cover = static_cast<Cover>(__reduce_or_sync(kWholeWarp, found));
      if (lane.index == 0) p.set(at, cover);
    } else {
      p.pack_block(at, lane);
    }
  }
}

}  // namespace

void make_block_mask(const BlockMaskProblem& p, const Context& context) {
  const DeviceScope scope(p.device);
  launch(block_mask_kernel, {p, fault_flag(p.device)}, grid_for_rows(p.items(), p.device), p.device,
         context);
}

}  // namespace foveal::cuda
