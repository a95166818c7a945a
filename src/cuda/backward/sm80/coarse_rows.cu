// Sums the rows again whose `lse` is too large for f32 to give their weights back.
#include "cuda/backward/passes.hpp"
#include "cuda/backward/sm80/square.cuh"

namespace foveal::cuda::backward {
namespace {

using namespace sm80::square;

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
  if (!job.is_coarse_row(lse) || !isfinite(job.deltas[row])) return;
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
  if (job.scores == Scores::plain) job.flags->is_spoiled = 1;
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

void queue_coarse_rows(const Job& job, const Context& context) {
  const Problem& p = job.problem;
  const auto kernel =
      with_element(p.q.dtype, []<class T>(T) -> void (*)(Job) { return coarse_rows_kernel<T>; });
  const int blocks = std::min(p.heads * job.spans(), 3 * gpu(p.device).multiprocessors);
  launch(kernel, job, {blocks, kThreads}, p.device, context);
}

}  // namespace foveal::cuda::backward
