// Plans a ragged batch on the device, so that a captured graph follows the lengths it is replayed
// with: long sequences are split, and the costliest jobs are dealt first.
#include "cuda/runtime/runtime.hpp"
#include "cuda/schedule/tiles.cuh"

namespace foveal::cuda {
namespace {

constexpr int kThreads = 256;
/// Jobs are sorted by cost into this many ranks: the first half dense, the second streaming.
constexpr int kRanks = 2 * kWarpSize;
/// Up to this many rows a key head, a job is bound by memory and its partial result is small.
constexpr int kStreamingRows = 32;
constexpr int kLeastBlocksPerJob = 2;

using Count = unsigned long long;

/// What one sequence asks for.
struct Demand {
  int queries = 0;
  int tiles = 0;
  int rows = 0;
  int most_blocks = 0;
  int chunks = 0;
  Count blocks = 0;
  bool streams = true;
  bool is_group = false;
  bool is_member = false;

  Demand() = default;
  /// The first `shared_keys` are its group's work.
  FOVEAL_DEVICE Demand(const Problem& p, const Schedule& schedule, const Sequence& s,
                       int shared_keys = 0)
      : queries(s.queries), is_member(shared_keys > 0) {
    if (queries == 0) {
      tiles = schedule.metadata.is_reused ? p.kv_heads * schedule.tiling.row_tiles(1) : 0;
      return;
    }
    const Tiling& tiling = schedule.tiling;
    const int row_tiles = tiling.row_tiles(queries);
    const KeyRange first = from(shared_keys, tiling.window(p, s, 0));
    const KeyRange last = from(shared_keys, tiling.window(p, s, row_tiles - 1));
    tiles = row_tiles * p.kv_heads;
    rows = queries * p.heads;
    most_blocks = max(tiling.blocks(first), tiling.blocks(last));
    chunks = tiling.chunks({first.lo, last.hi}).size();
    blocks = Count{1} * tiles * (tiling.blocks(first) + tiling.blocks(last)) / 2;
    streams = rows <= kStreamingRows * p.kv_heads;
  }

  /// However many rows it has, a group's jobs go by their length among its members' own.
  FOVEAL_DEVICE Demand(const Problem& p, const Schedule& schedule, const PrefixGroup& group)
      : Demand(p, schedule, sequence_of(schedule.prefixes, group)) {
    streams = true;
    is_group = true;
  }

  FOVEAL_DEVICE Count partial_rows(int splits) const {
    const int parts = is_member ? splits + 1 : splits > 1 || is_group ? splits : 0;
    return Count{1} * rows * parts;
  }

  /// `share` is the blocks that each worker would get in a perfect balance.
  FOVEAL_DEVICE int splits(const Problem& p, const Schedule& schedule, int share) const {
    if (schedule.splits != 0) return schedule.splits;
    // Splitting a dense job costs more than a little imbalance.
    const int longest = streams ? share / schedule.streaming_jobs : share + share / 4;
    const int limit = max(longest, kLeastBlocksPerJob);
    if (most_blocks <= limit) return 1;
    return p.batch_invariant ? chunks : ceil_div(most_blocks, limit);
  }
};

class Balancer {
 public:
  FOVEAL_DEVICE Balancer(const Problem& p, const Schedule& schedule)
      : p_(p), schedule_(schedule), entries_(entry_count(p, schedule)) {
    if (threadIdx.x < entries_) own_ = demand_of(static_cast<int>(threadIdx.x));
  }

  /// From now on every sequence counts as empty.
  FOVEAL_DEVICE void ignore_lengths() {
    ignores_lengths_ = true;
    own_ = demand_of(static_cast<int>(threadIdx.x));
  }

  /// Calls `visit(index, demand)` on this thread's sequences and groups.
  template <class Visit>
  FOVEAL_DEVICE void for_each(Visit visit) const {
    for (int index = static_cast<int>(threadIdx.x); index < entries_; index += kThreads) {
      visit(index, index < kThreads ? own_ : demand_of(index));
    }
  }

  /// The sum of `term(demand)` over the batch, in every thread.
  template <class Term>
  FOVEAL_DEVICE Count sum(Term term) const {
    __shared__ Count by_warp[kThreads / kWarpSize];
    Count total = 0;
    for_each([&](int, const Demand& demand) { total += term(demand); });
    for (int step = 1; step < kWarpSize; step *= 2)
      total += __shfl_xor_sync(kWholeWarp, total, step);
    __syncthreads();
    by_warp[threadIdx.x / kWarpSize] = total;
    __syncthreads();
    total = 0;
    for (const Count part : by_warp) total += part;
    return total;
  }

 private:
  FOVEAL_DEVICE Demand demand_of(int index) const {
    if (ignores_lengths_) return index < p_.batch ? Demand(p_, schedule_, Sequence{}) : Demand();
    const SharedPrefixes& prefixes = schedule_.prefixes;
    if (index >= p_.batch) return {p_, schedule_, prefixes.groups[index - p_.batch]};
    return {p_, schedule_, sequence_of(p_, index), prefixes ? prefixes.memberships[index].keys : 0};
  }

  const Problem& p_;
  const Schedule& schedule_;
  const int entries_;
  bool ignores_lengths_ = false;
  Demand own_;
};

/// Steps of a quarter octave, the costliest first.
FOVEAL_DEVICE int rank_of(const Demand& demand, int splits) {
  const float blocks =
      __fdividef(static_cast<float>(demand.most_blocks), static_cast<float>(splits));
  const int steps = static_cast<int>(4 * __log2f(fmaxf(blocks, 1)));
  return (demand.streams ? kRanks : kRanks / 2) - 1 - min(steps, kRanks / 2 - 1);
}

/// Turns each rank's count into the sum of those before it. One warp calls it.
FOVEAL_DEVICE Metadata::Totals accumulate(Count (&ranks)[kRanks]) {
  Count totals[2];
  Count earlier = 0;
  FOVEAL_UNROLL
  for (int half = 0; half < 2; ++half) {
    Count& rank = ranks[half * kWarpSize + lane_index()];
    Count running = rank;
    for (int step = 1; step < kWarpSize; step *= 2) {
      const Count below = __shfl_up_sync(kWholeWarp, running, step);
      if (lane_index() >= step) running += below;
    }
    rank = earlier + running - rank;
    totals[half] = earlier += __shfl_sync(kWholeWarp, running, kWarpSize - 1);
  }
  return {.jobs = static_cast<int>(totals[1]), .dense_jobs = static_cast<int>(totals[0])};
}

__global__ void __launch_bounds__(kThreads)
    balance_kernel(const __grid_constant__ ScheduledProblem arguments) {
  const Problem& p = arguments.problem;
  const Schedule& schedule = arguments.schedule;
  // A rank counts sequences in its high half and jobs in its low half: one atomic hands out both.
  __shared__ Count ranks[kRanks];
  __shared__ Count partial_rows;
  if (threadIdx.x < kRanks) ranks[threadIdx.x] = 0;
  if (threadIdx.x == 0) partial_rows = 0;
  await_previous_kernel();
  if (threadIdx.x == 0) *schedule.counter = 0;
  if (schedule.metadata.entries == nullptr) return;

  Balancer balancer(p, schedule);
  // Offsets that overlap can claim more rows than the batch has room for. That is reported later.
  const Count rows =
      balancer.sum([](const Demand& demand) { return demand.is_group ? 0 : demand.rows; });
  if (rows > p.query_tokens() * p.heads) balancer.ignore_lengths();
  const Count blocks = balancer.sum([](const Demand& demand) { return demand.blocks; });
  constexpr int kMaxShare = kMaxCount / 2;
  int share = static_cast<int>(fminf(static_cast<float>(blocks) / schedule.workers + 1, kMaxShare));
  const auto partials_of = [&](const Demand& demand) {
    return demand.partial_rows(demand.splits(p, schedule, share));
  };
  const auto entry_of = [&](const Demand& demand, int splits) {
    return atomicAdd(&ranks[rank_of(demand, splits)], Count{1} << 32 | demand.tiles * splits);
  };

  // Halves that leave a second round mostly empty gain nothing, so those jobs are cut finer.
  const Count jobs = balancer.sum([&](const Demand& demand) {
    const int splits = demand.splits(p, schedule, share);
    return Count{1} * demand.tiles * (splits == 2 && !demand.streams ? 2 : kMaxCount);
  });
  if (jobs > schedule.workers && 2 * jobs < 3 * schedule.workers)
    share = share / 2 - share / 16 + 1;
  while (balancer.sum(partials_of) > schedule.partials.capacity) share *= 2;

  balancer.for_each([&](int index, const Demand& demand) {
    const int splits = demand.splits(p, schedule, share);
    const Count own_rows = demand.partial_rows(splits);
    const Count first_partial = own_rows > 0 ? atomicAdd(&partial_rows, own_rows) : 0;
    schedule.metadata.allotments[index] = {demand.queries, splits,
                                           static_cast<int64_t>(first_partial)};
    entry_of(demand, splits);
  });
  __syncthreads();
  if (threadIdx.x < kWarpSize) *schedule.metadata.totals = accumulate(ranks);
  __syncthreads();
  balancer.for_each([&](int index, const Demand& demand) {
    const Count place = entry_of(demand, demand.splits(p, schedule, share));
    schedule.metadata.entries[place >> 32] = {static_cast<int>(place), index};
  });
}

}  // namespace

void balance(const Problem& p, const Schedule& schedule, const Context& context) {
  if (schedule.prefixes) find_prefixes(p, schedule, context);
  launch(balance_kernel, {p, schedule}, {.threads = kThreads}, p.device, context);
}

}  // namespace foveal::cuda
