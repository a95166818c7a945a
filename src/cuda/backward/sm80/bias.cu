// The portable kernel for the bias's gradient, and the last pass of every such kernel.
#include "cuda/backward/bias_sum.cuh"
#include "cuda/backward/passes.hpp"
#include "cuda/backward/sm80/square.cuh"
#include "cuda/ops/row_kernel.cuh"

namespace foveal::cuda::backward {
namespace {

using namespace sm80::square;

template <class T>
__global__ void __launch_bounds__(kThreads)
    bias_gradient_kernel(const __grid_constant__ Arguments args) {
  __shared__ Operands<T> operands;
  const Job& job = args.job;
  const BackwardProblem& p = job.problem;
  await_previous_kernel();
  if (job.flags->has_bad_layout) return;
  Fragment<kSide> sums;
  sums.clear();
  for_each_member(job, args.bias_sum, [&](const Sequence& s, const Step& step) {
    const Patch<T, Axis::queries, kSide> patch(job, s, step, warp_index() * 16);
    Fragment<kSide> scores;
    Fragment<kSide> gradients;
    operands.multiply(scores, gradients, p, s, step);
    patch.drop(gradients, patch.kept());
    patch.subtract_deltas(gradients, job.deltas + step.row);
    patch.apply_options(scores);
    Fragment<kSide> probs = scores;
    patch.template exponentiate<Scores::general>(probs, job.log2_sums + step.row);
    // dS = P (dP - delta), of which what is hidden adds nothing.
    sums.for_each([&](int row, int n, float& x) {
      if (scores(row, n) != -kInfinity) x = fmaf(probs(row, n), gradients(row, n), x);
    });
  });
  write_bias_sums(p, args.bias_sum, sums, warp_index() * 16);
}

/// The terms of one element of the gradient: every part's, and every row's or column's where the
/// bias has only one.
FOVEAL_SHARED int terms_along(const BackwardProblem& p, const BiasSum& sum, int axis) {
  return p.bias_shape[axis] == 1 ? sum.side : 1;
}

/// `Lanes` threads to an element.
template <int Lanes>
__global__ void __launch_bounds__(kRowThreads)
    partials_kernel(const __grid_constant__ Arguments args) {
  const BackwardProblem& p = args.job.problem;
  const BiasSum& sum = args.bias_sum;
  await_previous_kernel();
  const int rows = terms_along(p, sum, 2);
  const int columns = terms_along(p, sum, 3);
  const int64_t count =
      int64_t{p.bias_shape[0]} * p.bias_shape[1] * p.bias_shape[2] * p.bias_shape[3];
  for (int64_t element = (int64_t{row_warp()} * kWarpSize + lane_index()) / Lanes; element < count;
       element += int64_t{row_warps()} * kWarpSize / Lanes) {
    const auto [sequence, head, query, key] = BlockPlace{}.plus(element, p.bias_shape).at;
    const int plane = sequence * sum.blocks[1] + head;
    const int block = (plane * sum.blocks[2] + query / sum.side) * sum.blocks[3] + key / sum.side;
    double total = 0;
    for (int n = lane_index() % Lanes; n < sum.parts * rows * columns; n += Lanes) {
      const int64_t first_row =
          (int64_t{n / columns / rows} * sum.block_count() + block) * sum.side;
      const int64_t row = first_row + query % sum.side + n / columns % rows;
      total += sum.partials[row * sum.side + key % sum.side + n % columns];
    }
    for (int distance = Lanes / 2; distance > 0; distance /= 2) {
      total += __shfl_xor_sync(kWholeWarp, total, distance);
    }
    store(p.d_bias.at(sequence, head, query, key), static_cast<float>(total));
  }
}

}  // namespace

Kernel bias_kernel(DType dtype) {
  const auto kernel = with_element(
      dtype, []<class T>(T) -> void (*)(Arguments) { return bias_gradient_kernel<T>; });
  return {.function = reinterpret_cast<const void*>(kernel),
          .threads = kThreads,
          .queries = kSide,
          .keys = kSide,
          .blocks_per_multiprocessor = 3};
}

void queue_partials(const Arguments& args, const Context& context) {
  const BackwardProblem& p = args.job.problem;
  const bool is_long = terms_along(p, args.bias_sum, 2) * terms_along(p, args.bias_sum, 3) > 1;
  launch(is_long ? partials_kernel<kWarpSize> : partials_kernel<1>, args,
         grid_for_rows(kMaxCount, p.device), p.device, context);
}

}  // namespace foveal::cuda::backward
