// Zeroes the gradients that no tile reaches.
#include "cuda/backward/passes.hpp"
#include "cuda/backward/walk.cuh"
#include "cuda/ops/row_kernel.cuh"

namespace foveal::cuda::backward {
namespace {

/// Calls `clear(n)` with the whole warp on those of `count` things that a lane finds `is_blank(n)`.
template <class IsBlank, class Clear>
FOVEAL_DEVICE void for_each_blank(int64_t count, IsBlank is_blank, Clear clear) {
  for (int64_t first = int64_t{row_warp()} * kWarpSize; first < count;
       first += int64_t{row_warps()} * kWarpSize) {
    const int64_t own = first + lane_index();
    for (uint32_t left = __ballot_sync(kWholeWarp, own < count && is_blank(own)); left != 0;
         left &= left - 1) {
      clear(first + __ffs(static_cast<int>(left)) - 1);
    }
  }
}

/// `row_at(n)` gives the address of each of `count` rows.
template <class RowAt>
FOVEAL_DEVICE void clear_rows(int count, int channels, DType dtype, RowAt row_at) {
  const int pieces = channels * stride_bytes(dtype) / 16;
  for_each_channel(count * pieces,
                   [&](int n) { store(row_at(n / pieces) + n % pieces * 16, uint4{}); });
}

/// dQ of the spans that see no key. It comes last, since a larger block of queries may have put a
/// NaN there, which the careful run does not come to.
__global__ void __launch_bounds__(kRowThreads) blind_spans_kernel(const __grid_constant__ Job job) {
  const BackwardProblem& p = job.problem;
  await_previous_kernel();
  if (job.flags->has_bad_layout) return;
  const int blank_spans = job.query_blocks.size / kSpanQueries;
  const auto row_of = [&](int64_t n) {
    return (static_cast<int>(n) / p.heads + blank_spans) * kSpanQueries;
  };
  const auto is_blind = [&](int64_t n) {
    const Sequence s = job.sequence_at(row_of(n));
    const int query = row_of(n) - job.first_row(s);
    if (query >= s.queries) return false;
    const Sight<kSpanQueries, kColumnKeys> sight(job, s, job.first_row(s), n % p.heads, query);
    return sight.count_seen(0, kMaxCount) == 0;
  };
  for_each_blank((job.spans() - blank_spans) * p.heads, is_blind, [&](int64_t n) {
    const Sequence s = job.sequence_at(row_of(n));
    const int query = row_of(n) - job.first_row(s);
    clear_rows(min(kSpanQueries, s.queries - query), p.d, p.d_q.dtype,
               [&](int row) { return p.d_q.row(query_slot(p, s, query + row), n % p.heads); });
  });
}

struct Clearing {
  Problem problem;
  Rows gradient;
  bool is_of_queries;
  int heads;
  int channels;
  bool clears_all;
};

FOVEAL_DEVICE bool is_in_a_sequence(const Clearing& job, Slot slot) {
  const Problem& p = job.problem;
  const View<1>& offsets = job.is_of_queries ? p.q_offsets : p.kv_offsets;
  const auto starts_by_then = [&](int index) { return offsets.integer(index) <= slot.token; };
  const Sequence s = sequence_of(p, offsets ? last_where(p.batch, starts_by_then) : slot.outer);
  const int token = slot.token - (job.is_of_queries ? s.first_query : s.first_key);
  return token >= 0 && token < (job.is_of_queries ? s.queries : s.keys);
}

__global__ void __launch_bounds__(kRowThreads)
    unused_tokens_kernel(const __grid_constant__ Clearing job) {
  await_previous_kernel();
  const Rows& rows = job.gradient;
  const auto slot_of = [&](int64_t token) {
    return Slot{static_cast<int>(token / rows.token_count),
                static_cast<int>(token % rows.token_count)};
  };
  const auto is_unused = [&](int64_t token) {
    return job.clears_all || !is_in_a_sequence(job, slot_of(token));
  };
  for_each_blank(row_count(rows, 1), is_unused, [&](int64_t token) {
    clear_rows(job.heads, job.channels, rows.dtype,
               [&](int head) { return rows.row(slot_of(token), head); });
  });
}

Grid grid_for_lanes(int64_t count, Device device) {
  return grid_for_rows(ceil_div<int64_t>(count, kWarpSize), device);
}

}  // namespace

void queue_zeros(const Job& job, bool clears_all, const Context& context) {
  const BackwardProblem& p = job.problem;
  const auto clear = [&](const Rows& gradient, bool is_of_queries, int heads, int channels) {
    launch(unused_tokens_kernel, Clearing{p, gradient, is_of_queries, heads, channels, clears_all},
           grid_for_lanes(row_count(gradient, 1), p.device), p.device, context);
  };
  if (!clears_all) {
    launch(blind_spans_kernel, job, grid_for_lanes(int64_t{job.spans()} * p.heads, p.device),
           p.device, context);
  }
  if (clears_all || p.q_offsets) clear(p.d_q, true, p.heads, p.d);
  if (clears_all || p.kv_offsets || p.kv_lengths) {
    clear(p.d_k, false, p.kv_heads, p.d);
    clear(p.d_v, false, p.kv_heads, p.dv);
  }
}

}  // namespace foveal::cuda::backward
