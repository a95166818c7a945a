// What the kernels for the bias's gradient share.
#pragma once

#include "cuda/backward/bias_sum.hpp"
#include "cuda/backward/patch.cuh"

namespace foveal::cuda::backward {

/// A block of scores, by the bias's axes.
struct BlockPlace {
  int at[4] = {};

  /// Adds a number's digits, of which the last axis has the lowest.
  template <class Number>
  FOVEAL_DEVICE BlockPlace plus(Number number, const int (&extents)[4]) const {
    BlockPlace sum = *this;
    FOVEAL_UNROLL
    for (int axis = 3; axis >= 0; --axis) {
      if (extents[axis] == 1) continue;
      sum.at[axis] += static_cast<int>(number % extents[axis]);
      number /= extents[axis];
    }
    return sum;
  }
};

/// This thread block's block of the gradient, which is also its first member.
FOVEAL_DEVICE BlockPlace own_block(const BiasSum& sum) {
  return BlockPlace{}.plus(static_cast<int>(blockIdx.x) % sum.block_count(), sum.blocks);
}

/// The step of a member, or none if the windows hide it.
FOVEAL_DEVICE bool find_step(Step& step, const Job& job, BlockPlace place, int side) {
  const Problem& p = job.problem;
  const Sequence s = sequence_of(p, place.at[0]);
  const int query = place.at[2] * side;
  const int key = place.at[3] * side;
  const KeyRange seeing = queries_seeing(p, s, {key, key + side});
  if (seeing.empty() || seeing.hi <= query || seeing.lo >= query + side) return false;
  const bool is_whole = query + side <= s.queries && window_of(p, s, query + side - 1).lo <= key &&
                        window_of(p, s, query).hi >= key + side;
  step = {.head = place.at[1],
          .first_query = query,
          .first_key = key,
          .row = place.at[1] * job.rows + job.first_row(s) + query,
          .is_partial = !is_whole || p.key_ranges || p.mask || p.block_mask};
  for (int n = 0; n < min(side, s.queries - query); n += kSpanQueries) {
    step.is_coarse |= job.is_coarse[(step.row + n) / kSpanQueries] != 0;
  }
  return true;
}

/// From `member` on, the first that is not past its sequence's end. In a packed batch nearly all
/// are.
FOVEAL_DEVICE int64_t next_member(const Job& job, const BiasSum& sum, int64_t member) {
  const BlockPlace place = own_block(sum).plus(member, sum.members);
  const Sequence s = sequence_of(job.problem, place.at[0]);
  const int64_t of_keys = sum.members[3];
  if (place.at[2] * sum.side >= s.queries) return round_up(member + 1, sum.members[2] * of_keys);
  return place.at[3] * sum.side >= s.keys ? round_up(member + 1, of_keys) : member;
}

/// Calls `visit(sequence, step)` on this thread block's members. A warp finds 32 at a time.
template <class Visit>
FOVEAL_DEVICE void for_each_member(const Job& job, const BiasSum& sum, Visit visit) {
  const int64_t share = ceil_div<int64_t>(sum.member_count(), sum.parts);
  int64_t first = blockIdx.x / sum.block_count() * share;
#pragma unroll 1
  for (const int64_t end = min(first + share, sum.member_count()); first < end;
       first = next_member(job, sum, first + kWarpSize)) {
    const BlockPlace place = own_block(sum).plus(first + lane_index(), sum.members);
    Step own{};
    const bool is_found = first + lane_index() < end && find_step(own, job, place, sum.side);
#pragma unroll 1
    for (uint32_t left = __ballot_sync(kWholeWarp, is_found); left != 0; left &= left - 1) {
      const auto shared = [&](int x) {
        return __shfl_sync(kWholeWarp, x, __ffs(static_cast<int>(left)) - 1);
      };
      visit(sequence_of(job.problem, shared(place.at[0])),
            Step{.head = shared(own.head),
                 .first_query = shared(own.first_query),
                 .first_key = shared(own.first_key),
                 .row = shared(own.row),
                 .is_partial = shared(own.is_partial) != 0,
                 .is_coarse = shared(own.is_coarse) != 0});
    }
  }
}

/// Writes a warp's 16 rows, `first_row` into the thread block's block.
template <int Keys>
FOVEAL_DEVICE void write_bias_sums(const BackwardProblem& p, const BiasSum& sum,
                                   Fragment<Keys>& sums, int first_row) {
  const int row = first_row + row_in_warp(0);
  if (sum.has_partials) {
    float* first = sum.partials + (int64_t{blockIdx.x} * Keys + row) * Keys + first_column();
    sums.for_each([&](int far, int n, float x) { first[far * 8 * Keys + column_step(n)] = x; });
    return;
  }
  const BlockPlace own = own_block(sum);
  const int query = own.at[2] * Keys + row;
  const int key = own.at[3] * Keys + first_column();
  std::byte* first = p.d_bias.at(own.at[0], own.at[1], query, key);
  sums.for_each([&](int far, int n, float x) {
    if (query + far * 8 >= p.bias_shape[2] || key + column_step(n) >= p.bias_shape[3]) return;
    store(first + far * 8 * p.d_bias.strides[2] + column_step(n) * p.d_bias.strides[3], x);
  });
}

}  // namespace foveal::cuda::backward
