#include "core/sum_problem.hpp"
#include "cuda/ops/operations.hpp"
#include "cuda/ops/row_kernel.cuh"

namespace foveal::cuda {
namespace {

/// The elements of a row that a warp takes at once.
constexpr int kRun = 4 * kWarpSize;

FOVEAL_SHARED int64_t run_count(const SumProblem& p) {
  return p.rows() * ceil_div(p.shape[3], kRun);
}

__global__ void __launch_bounds__(kRowThreads) sum_kernel(const __grid_constant__ SumProblem p) {
  await_previous_kernel();
  const int runs = ceil_div(p.shape[3], kRun);
  for (int64_t run = blockIdx.x * kRowWarps + warp_index(); run < run_count(p);
       run += gridDim.x * kRowWarps) {
    const int64_t row = run / runs;
    const int64_t plane = row / p.shape[2];
    const auto i = static_cast<int>(plane / p.shape[1]);
    const auto j = static_cast<int>(plane % p.shape[1]);
    const auto k = static_cast<int>(row % p.shape[2]);
    const int first = static_cast<int>(run % runs) * kRun;
    for_each_channel(min(kRun, p.shape[3] - first), [&](int l) { p.compute(i, j, k, first + l); });
  }
}

}  // namespace

void sum(const SumProblem& p, const Context& context) {
  const DeviceScope scope(p.device);
  launch(sum_kernel, p, grid_for_rows(run_count(p), p.device), p.device, context);
}

}  // namespace foveal::cuda
