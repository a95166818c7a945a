// Sorts a mask's tiles into hidden, full and partial, so that the main kernels skip the first and
// read the mask only in the last.
#include "cuda/backward/passes.hpp"
#include "cuda/backward/shown.cuh"
#include "cuda/ops/row_kernel.cuh"

namespace foveal::cuda::backward {
namespace {

constexpr int kThreads = 32 * kWarpSize;
static_assert(kSpanQueries == kWarpSize);

struct Seen {
  bool any = false;
  bool all = true;
};

FOVEAL_DEVICE Seen sort_mask(const Problem& p, int sequence, int head, int query, KeyRange keys) {
  Seen seen;
  for (int key = keys.lo; key < keys.hi; key += kWordKeys) {
    const int count = min(keys.hi - key, kWordKeys);
    const uint32_t shown = mask_bits(p, sequence, head, query, key, count) & lowest_bits(count);
    seen = {seen.any || shown != 0, seen.all && shown == lowest_bits(count)};
  }
  return seen;
}

/// The kernels add a bias everywhere, so only its hidden tiles matter. Most end at the first look.
FOVEAL_DEVICE Seen sort_bias(const Problem& p, int sequence, int head, KeyRange queries,
                             KeyRange keys) {
  constexpr int kQueriesAtOnce = 8;
  Seen seen;
  for (int first = queries.lo; first < queries.hi; first += kQueriesAtOnce) {
    FOVEAL_UNROLL
    for (int n = 0; n < kQueriesAtOnce * 2; ++n) {
      const int query = min(first + n / 2, queries.hi - 1);
      const int key = min(keys.lo + n % 2 * kWarpSize + lane_index(), keys.hi - 1);
      seen.any |= p.bias.number(sequence, head, query, key) != -kInfinity;
    }
    if (__any_sync(kWholeWarp, seen.any)) break;
  }
  return seen;
}

/// What a word of the map stands for, and one of its columns.
struct Place {
  int sequence;
  int head;
  KeyRange queries;
  KeyRange keys;

  FOVEAL_DEVICE Place(const Job& job, int64_t word, int column) {
    const TileMap& map = job.tile_map;
    const int64_t span = word / map.words_per_span;
    const int first_query = static_cast<int>(span % map.spans) * kSpanQueries;
    const int first_key = (static_cast<int>(word % map.words_per_span) * 32 + column) * kColumnKeys;
    sequence = static_cast<int>(span / map.spans / map.heads);
    head = static_cast<int>(span / map.spans % map.heads) * map.group;
    queries = {first_query, min(first_query + kSpanQueries, job.problem.max_queries)};
    keys = {first_key, min(first_key + kColumnKeys, job.problem.max_keys)};
  }
};

/// A thread block makes a word: it has a warp for each column, and a lane for each query.
__global__ void __launch_bounds__(kThreads) dense_kernel(const __grid_constant__ Job job) {
  __shared__ uint8_t any[32];
  __shared__ uint8_t all[32];
  const Problem& p = job.problem;
  await_previous_kernel();
  for (int64_t word = blockIdx.x; word < job.tile_map.size(); word += gridDim.x) {
    const auto [sequence, head, queries, keys] = Place(job, word, warp_index());
    Seen seen;
    if (p.mask) {
      seen = sort_mask(p, sequence, head, min(queries.lo + lane_index(), queries.hi - 1), keys);
    } else if (!keys.empty()) {
      seen = sort_bias(p, sequence, head, queries, keys);
    }
    any[warp_index()] = __any_sync(kWholeWarp, seen.any);
    all[warp_index()] = __all_sync(kWholeWarp, seen.all);
    __syncthreads();
    const Columns columns{__ballot_sync(kWholeWarp, any[lane_index()]),
                          __ballot_sync(kWholeWarp, all[lane_index()])};
    if (threadIdx.x == 0) job.tile_map.words[word] = columns;
    __syncthreads();
  }
}

/// A warp makes a word, from a block mask's blocks alone.
__global__ void __launch_bounds__(kRowThreads) blocks_kernel(const __grid_constant__ Job job) {
  await_previous_kernel();
  for (int64_t word = row_warp(); word < job.tile_map.size(); word += row_warps()) {
    const auto [sequence, head, queries, keys] = Place(job, word, lane_index());
    const Cover cover = keys.empty()
                            ? Cover::hidden
                            : job.problem.block_mask.cover(sequence, head, queries.lo,
                                                           queries.hi - 1, keys.lo, keys.hi - 1);
    job.tile_map.words[word] = {__ballot_sync(kWholeWarp, cover != Cover::hidden),
                                __ballot_sync(kWholeWarp, cover == Cover::full)};
  }
}

}  // namespace

void queue_tile_map(const Job& job, const Context& context) {
  const Device device = job.problem.device;
  const int64_t words = job.tile_map.size();
  if (job.problem.block_mask)
    return launch(blocks_kernel, job, grid_for_rows(words, device), device, context);
  launch(dense_kernel, job, {grid_for_rows(words * kRowWarps, device).blocks, kThreads}, device,
         context);
}

}  // namespace foveal::cuda::backward
