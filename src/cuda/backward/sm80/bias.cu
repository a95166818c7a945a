// The portable kernels that only a bias needs: its gradient, and the rows that it makes coarse.
// Their thread blocks own 64 queries, and several on a multiprocessor overlap each other's loads.
#include "cuda/backward/bias_sum.cuh"
#include "cuda/backward/passes.hpp"
#include "cuda/backward/sm80/products.cuh"
#include "cuda/ops/row_kernel.cuh"

namespace foveal::cuda::backward {
namespace {

constexpr int kSide = 64;
constexpr int kThreads = kSide / 16 * kWarpSize;

template <class T>
struct Operands {
  static constexpr int kChannels = 128 / sizeof(T);

  sm80::PaddedTile<T, kSide, kChannels> queries, d_outs, keys, values;

  /// S = Q K^T and dP = dO V^T.
  FOVEAL_DEVICE void multiply(Fragment<kSide>& scores, Fragment<kSide>& gradients,
                              const BackwardProblem& p, const Sequence& s, const Step& step) {
    scores.clear();
    gradients.clear();
#pragma unroll 1
    for (int chunk = 0; chunk * kChannels < max(p.d, p.dv); ++chunk) {
      __syncthreads();
      sm80::fetch_queries<kThreads>(queries, d_outs, p, s, step, chunk);
      sm80::fetch_keys<kThreads>(keys, values, p, s, step, chunk);
      commit_copies();
      await_copies<0>();
      __syncthreads();
      sm80::add_dots(scores, queries, warp_index() * 16, keys);
      sm80::add_dots(gradients, d_outs, warp_index() * 16, values);
    }
  }
};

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

/// A lane's share of a row's maximum and sum.
struct RowSum {
  float max = -kInfinity;
  float sum = 0;

  FOVEAL_DEVICE void raise_max(float score) {
    if (score <= max) return;
    sum *= __expf(max - score);
    max = score;
  }
  FOVEAL_DEVICE void add(float score) { sum += score == -kInfinity ? 0 : __expf(score - max); }
};

FOVEAL_DEVICE void write_coarse_row(const Job& job, const Sequence& s, int head, int query,
                                    RowSum own) {
  const Problem& p = job.problem;
  own.sum = quad_sum(own.sum);
  if (query >= s.queries || lane_index() % 4 != 0) return;
  const Slot slot = query_slot(p, s, query);
  const float lse = p.lse.number(slot.outer, slot.token, head);
  const int row = head * job.rows + job.first_row(s) + query;
  if (!is_coarse_lse(lse, p.q.dtype) || !isfinite(job.deltas[row])) return;
  if (p.sinks) {
    own.raise_max(p.sinks.number(head));
    own.add(p.sinks.number(head));
  }
  const bool is_whole = own.sum > 0 && !has_further_keys(lse, own.max + double{logf(own.sum)});
  job.maxes[row] = is_whole ? own.max : lse;
  job.log2_sums[row] = is_whole ? log2f(own.sum) : 0;
}

/// A thread block for each head and span. It has rows for two spans, and the second goes along.
template <class T>
__global__ void __launch_bounds__(kThreads) coarse_rows_kernel(const __grid_constant__ Job job) {
  __shared__ Operands<T> operands;
  const BackwardProblem& p = job.problem;
  await_previous_kernel();
  // As a rule none of this block's spans is coarse, which its threads find out in one go.
  bool has_any = false;
  for (int span = threadIdx.x * gridDim.x + blockIdx.x; span < p.heads * job.spans();
       span += kThreads * gridDim.x) {
    has_any = has_any || job.is_coarse[span] != 0;
  }
  if (!__syncthreads_or(has_any) || job.flags->has_bad_layout) return;
  for (int span = blockIdx.x; span < p.heads * job.spans(); span += gridDim.x) {
    if (job.is_coarse[span] == 0) continue;
    const int row = span % job.spans() * kSpanQueries;
    const Sequence s = job.sequence_at(row);
    const KeyRange keys = job.span_keys[row / kSpanQueries].any;
    Step step{
        .head = span / job.spans(), .first_query = row - job.first_row(s), .is_partial = true};
    RowSum sums[2];
    for (step.first_key = keys.lo / kSide * kSide; step.first_key < keys.hi;
         step.first_key += kSide) {
      Fragment<kSide> scores;
      Fragment<kSide> unused;
      operands.multiply(scores, unused, p, s, step);
      Patch<T, Axis::queries, kSide>(job, s, step, warp_index() * 16).apply_options(scores);
      float maxes[2] = {-kInfinity, -kInfinity};
      scores.for_each([&](int far, int, float x) { maxes[far] = fmaxf(maxes[far], x); });
      sums[0].raise_max(quad_max(maxes[0]));
      sums[1].raise_max(quad_max(maxes[1]));
      scores.for_each([&](int far, int, float x) { sums[far].add(x); });
    }
    for (int far = 0; far < 2 && warp_index() * 16 < kSpanQueries; ++far) {
      write_coarse_row(job, s, step.head, step.first_query + warp_index() * 16 + row_in_warp(far),
                       sums[far]);
    }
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

void queue_coarse_rows(const Job& job, const Context& context) {
  const Problem& p = job.problem;
  const auto kernel =
      with_element(p.q.dtype, []<class T>(T) -> void (*)(Job) { return coarse_rows_kernel<T>; });
  const int blocks = std::min(p.heads * job.spans(), 3 * gpu(p.device).multiprocessors);
  launch(kernel, job, {blocks, kThreads}, p.device, context);
}

}  // namespace foveal::cuda::backward
