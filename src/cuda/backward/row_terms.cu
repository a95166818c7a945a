// The rows' terms, which the main kernels start from, and the sinks' gradient, which is their sum.
#include "cuda/backward/element.cuh"
#include "cuda/backward/passes.hpp"
#include "cuda/backward/walk.cuh"
#include "cuda/ops/row_kernel.cuh"
#include "cuda/schedule/faults.cuh"

namespace foveal::cuda::backward {
namespace {

template <class T>
FOVEAL_DEVICE float add_dot(float sum, uint4 a, uint4 b) {
  const uint32_t left[] = {a.x, a.y, a.z, a.w};
  const uint32_t right[] = {b.x, b.y, b.z, b.w};
  FOVEAL_UNROLL
  for (int i = 0; i < 4; ++i) {
    if constexpr (sizeof(T) == 4) {
      sum = fmaf(__uint_as_float(left[i]), __uint_as_float(right[i]), sum);
    } else {
      sum = fmaf(unpack<T>(left[i]).x, unpack<T>(right[i]).x, sum);
      sum = fmaf(unpack<T>(left[i]).y, unpack<T>(right[i]).y, sum);
    }
  }
  return sum;
}

/// A warp's 32 queries. Lane `n` speaks for row `n`.
template <class T>
class Span {
 public:
  FOVEAL_DEVICE Span(const Job& job, int index) : job_(job), p_(job.problem), index_(index) {
    if (index * kSpanQueries < job.query_blocks.size) return;
    s_ = job.sequence_at(index * kSpanQueries);
    first_query_ = index * kSpanQueries - job.first_row(s_);
    queries_ = first_query_ < 0 ? 0 : clamp(s_.queries - first_query_, 0, kSpanQueries);
  }

  FOVEAL_DEVICE void write_keys() const {
    const SpanKeys keys = find_keys();
    if (lane_index() == 0) job_.span_keys[index_] = keys;
  }

  FOVEAL_DEVICE void write_terms(int head) const {
    const Slot slot = slot_of(lane_index());
    const float lse = has_row() ? p_.lse.number(slot.outer, slot.token, head) : -kInfinity;
    const float d_lse = has_row() && p_.d_lse ? p_.d_lse.number(slot.outer, slot.token, head) : 0;
    const float dot = find_dot(head);
    const bool is_blank = lse == -kInfinity;
    const float delta = is_blank ? 0 : dot - d_lse;

    // The careful run clears a NaN out of dO, so the weights have to carry it.
    const float log2_sum = is_blank ? kInfinity : isfinite(delta) ? lse * kLog2E : NAN;

    const int span = head * job_.spans() + index_;
    const int row = span * kSpanQueries + lane_index();
    job_.log2_sums[row] = log2_sum;
    job_.deltas[row] = delta;
    job_.maxes[row] = 0;
    job_.is_coarse[span] = __any_sync(kWholeWarp, job_.is_coarse_row(lse));
    if (p_.d_sinks) {
      const float sink = p_.sinks.number(head);
      job_.sink_terms[span] =
          warp_sum(is_blank || sink == -kInfinity ? 0 : -expf(sink - lse) * delta);
    }
  }

 private:
  FOVEAL_DEVICE bool has_row() const { return lane_index() < queries_; }
  FOVEAL_DEVICE Slot slot_of(int row) const { return query_slot(p_, s_, first_query_ + row); }

  /// dO . O, with eight lanes to a row.
  FOVEAL_DEVICE float find_dot(int head) const {
    constexpr int kLanes = 8;
    const int first_row = lane_index() / kLanes * kLanes;
    float dots[kLanes] = {};
    const int pieces = queries_ == 0 ? 0 : p_.dv * static_cast<int>(sizeof(T)) / 16;
    for (int piece = lane_index() % kLanes; piece < pieces; piece += kLanes) {
      FOVEAL_UNROLL
      for (int n = 0; n < kLanes; ++n) {
        const Slot slot = slot_of(min(first_row + n, queries_ - 1));
        const auto* out = reinterpret_cast<const uint4*>(p_.out.row(slot, head));
        const auto* d_out = reinterpret_cast<const uint4*>(p_.d_out.row(slot, head));
        dots[n] = add_dot<T>(dots[n], __ldcs(out + piece), __ldg(d_out + piece));
      }
    }
    float own = 0;
    FOVEAL_UNROLL
    for (int n = 0; n < kLanes; ++n) {
      const float dot = warp_sum(dots[n], kLanes);
      if (lane_index() % kLanes == n) own = dot;
    }
    return own;
  }

  FOVEAL_DEVICE SpanKeys find_keys() const {
    const KeyRange own = has_row() ? visible_keys(p_, s_, first_query_ + lane_index()) : KeyRange{};
    const auto lowest = [](bool counts, int x) {
      return __reduce_min_sync(kWholeWarp, counts ? x : kMaxCount);
    };
    const auto highest = [](bool counts, int x) {
      return __reduce_max_sync(kWholeWarp, counts ? x : 0);
    };
    return {{lowest(!own.empty(), own.lo), highest(!own.empty(), own.hi)},
            {highest(has_row(), own.lo), lowest(has_row(), own.hi)}};
  }

  const Job& job_;
  const BackwardProblem& p_;
  int index_;

  Sequence s_;
  int first_query_ = 0;
  int queries_ = 0;
};

FOVEAL_DEVICE void check_layout(const Job& job) {
  const Problem& p = job.problem;
  bool is_bad = false;
  for (int index = threadIdx.x; p.is_ragged() && index < p.batch; index += kRowThreads) {
    const Fault fault = find_layout_fault(p, index);
    report(fault, job.fault_flag);
    is_bad = is_bad || fault;
  }
  const int has_bad_layout = __syncthreads_or(is_bad);
  if (threadIdx.x == 0) *job.flags = {has_bad_layout, 0};
}

template <class T>
__global__ void __launch_bounds__(kRowThreads) row_terms_kernel(const __grid_constant__ Job job) {
  await_previous_kernel();
  if (blockIdx.x == 0) check_layout(job);
  for (int64_t n = row_warp() * kWarpSize + lane_index(); n < job.counter_count;
       n += int64_t{row_warps()} * kWarpSize) {
    job.counters[n] = 0;
  }
  // From the end, which leaves in L2 what the main kernel reads first.
  const int heads = job.problem.heads;
  for (int n = job.spans() * heads - 1 - row_warp(); n >= 0; n -= row_warps()) {
    const Span<T> span(job, n / heads);
    span.write_terms(n % heads);
    if (n % heads == 0) span.write_keys();
  }
}

__global__ void __launch_bounds__(kRowThreads) sinks_kernel(const __grid_constant__ Job job) {
  __shared__ float of_warps[kRowWarps];
  await_previous_kernel();
  const int head = static_cast<int>(blockIdx.x);
  double sum = 0;
  for (int span = threadIdx.x; span < job.spans(); span += kRowThreads) {
    sum += job.sink_terms[head * job.spans() + span];
  }
  of_warps[warp_index()] = warp_sum(static_cast<float>(sum));
  __syncthreads();
  const float total = warp_sum(of_warps[lane_index() % kRowWarps], kRowWarps);
  if (threadIdx.x == 0) store(job.problem.d_sinks.at(head), total);
}

}  // namespace

void queue_row_terms(const Job& job, const Context& context) {
  const Problem& p = job.problem;
  const auto kernel =
      with_element(p.q.dtype, []<class T>(T) -> void (*)(Job) { return row_terms_kernel<T>; });
  launch(kernel, job, {ceil_div(job.spans() * p.heads, kRowWarps), kRowThreads}, p.device, context);
}

void queue_sink_gradient(const Job& job, const Context& context) {
  launch(sinks_kernel, job, {job.problem.heads, kRowThreads}, job.problem.device, context);
}

}  // namespace foveal::cuda::backward
