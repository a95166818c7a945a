// Quantizing and dequantizing, and copies within a cache.
#include "core/move_problem.hpp"
#include "cuda/ops/operations.hpp"
#include "cuda/ops/overlap_search.cuh"
#include "cuda/ops/staged_row.cuh"
#include "cuda/runtime/faults.hpp"
#include "cuda/schedule/faults.cuh"

namespace foveal::cuda {
namespace {

struct ConvertArguments : ConvertProblem {
  FaultCode* fault_flag;
};

__global__ void __launch_bounds__(kRowThreads)
    convert_kernel(const __grid_constant__ ConvertArguments p) {
  await_previous_kernel();
  clear_scale_padding(p.rows.to, blockIdx.x * kRowThreads + threadIdx.x, gridDim.x * kRowThreads);
  for_each_row(p.rows.from, p.heads, [&](Slot slot, int head) {
    float* x = read_row(p.rows, slot, head);
    for_each_channel(p.rotation.pairs,
                     [&](int pair) { unrotate_pair(p.rotation, slot, pair, x + p.rows.channels); });
    __syncwarp();
    write_row(p.rows, slot, head, x);
    report(find_value_fault(p.rows, p.heads, slot, slot, head, x, FaultKind::quantize_range),
           p.fault_flag);
  });
}

/// Raises each shared scale to the largest magnitude under it.
__global__ void __launch_bounds__(kRowThreads)
    measure_kernel(const __grid_constant__ ConvertProblem p) {
  await_previous_kernel();
  for_each_row(p.rows.from, p.heads, [&](Slot slot, int head) {
    const float* x = read_row(p.rows, slot, head);
    for_each_scale(p.measured, p.rows.channels, slot, head, x,
                   [](std::byte* scale, uint32_t largest) {
                     // Looking first spares most rows the atomic. A stale value is only too small.
                     if (largest > load<uint32_t>(scale))
                       atomicMax(reinterpret_cast<uint32_t*>(scale), largest);
                   });
  });
}

/// Zeroes the shared scales before they are measured, or turns what was measured into scales.
template <bool IsMeasured>
__global__ void __launch_bounds__(kRowThreads)
    scales_kernel(const __grid_constant__ ConvertProblem p) {
  await_previous_kernel();
  for (int64_t index = blockIdx.x * kRowThreads + threadIdx.x; index < p.scale_count();
       index += gridDim.x * kRowThreads) {
    std::byte* scale = p.scale_at(index);
    store(scale, IsMeasured ? p.fitted(load<float>(scale)) : 0.0F);
  }
}

struct MoveArguments : MoveProblem {
  MovePass pass;
  /// It runs in the last blocks of the first pass.
  OverlapGrid search;
  FaultCode* fault_flag;
};

__global__ void __launch_bounds__(kRowThreads)
    move_kernel(const __grid_constant__ MoveArguments p) {
  await_previous_kernel();
  for (int64_t row = row_warp(); row < p.row_count(); row += row_warps()) {
    move_row(p, p.pass, row, {lane_index(), kWarpSize});
  }
  if (p.pass != MovePass::save) return;
  for (int entry = row_warp() * kWarpSize + lane_index(); entry < p.entries;
       entry += row_warps() * kWarpSize) {
    report(find_move_fault(p, entry), p.fault_flag);
  }
  const auto block = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  if (block >= p.search.blocks) return;
  const OverlapSearch search{p.search, block, table_memory(), p.fault_flag};
  search.find_repeated_target(FaultKind::move_repeated_destination, p.entries,
                              [&](int entry) { return p.target(entry); });
}

}  // namespace

void convert(const ConvertProblem& p, const Context& context) {
  const DeviceScope scope(p.device);
  const Grid grid = grid_for_rows(row_count(p.rows.from, p.heads), p.device);
  if (p.fits_shared_scales) {
    const Grid for_scales = grid_for_rows(ceil_div<int64_t>(p.scale_count(), kWarpSize), p.device);
    launch(scales_kernel<false>, p, for_scales, p.device, context);
    launch(measure_kernel, p, grid, p.device, context);
    launch(scales_kernel<true>, p, for_scales, p.device, context);
  }
  FaultCode* flag = needs_check(p.rows) ? fault_flag(p.device) : nullptr;
  launch(convert_kernel, {p, flag}, grid, p.device, context);
}

void move(const MoveProblem& p, const Context& context) {
  const DeviceScope scope(p.device);
  for (const MovePass pass : {MovePass::save, MovePass::place}) {
    const OverlapGrid search =
        pass == MovePass::save ? overlap_grid(p.entries, 1, p.entries) : OverlapGrid{};
    const Grid grid{grid_for_rows(p.row_count(), p.device).blocks + search.blocks, kRowThreads,
                    search.table_bytes()};
    launch(move_kernel, {p, pass, search, fault_flag(p.device)}, grid, p.device, context);
  }
}

}  // namespace foveal::cuda
