#include "cuda/backward/pipeline.hpp"

#include <algorithm>
#include <cmath>

#include "cuda/backward/passes.hpp"
#include "cuda/runtime/faults.hpp"

namespace foveal::cuda::backward {
namespace {

/// How many steps a stream's tiles should be apart, and the fewest streams in a section. Both were
/// fitted on an H100: nearer tiles wait for their turns, and farther ones find the sums gone from
/// L2.
constexpr double kLagSteps = 2.4;
constexpr int kLeastSection = 4;
/// Kernels may read the terms of a whole block from any span on.
constexpr int kSlackRows = 128;
/// The tensor cores round each addition toward zero, so a longer sum would lose accuracy.
constexpr int64_t kMostRowsInASum = 1 << 16;
constexpr int kMostParts = 32;

// In steps: what a tile costs beside them, and what it costs to add to the sums of another part.
constexpr double kTileSteps = 2;
constexpr double kPartSteps = 2;

int chunks_of(const Problem& p, const Kernel& kernel) {
  return ceil_div(std::max(p.d, p.dv), kernel.channels);
}

int workers_for(const Problem& p, const Kernel& kernel) {
  return gpu(p.device).multiprocessors * kernel.blocks_per_multiprocessor;
}

/// The work of a kernel over keys. A packed batch's lengths are on the device, so their mean stands
/// in for them.
struct Extent {
  int64_t tiles;
  /// Of queries, in the longest tile.
  int64_t blocks;
  /// Whether the mean tile has half of those.
  bool is_triangular;

  Extent(const Problem& p, const Kernel& kernel) {
    const int batch = std::max(p.batch, 1);
    const int64_t queries = ceil_div<int64_t>(p.query_tokens(), batch);
    const int64_t keys = p.kv_offsets ? ceil_div(p.k.token_count, batch) : p.max_keys;
    const int64_t window = std::min(p.before, keys) + std::min(p.after, queries) + kernel.keys;
    tiles = ceil_div<int64_t>(keys, kernel.keys) * batch * p.kv_heads;
    blocks = std::max<int64_t>(ceil_div<int64_t>(std::min(queries, window), kernel.queries), 1);
    is_triangular = p.after == 0 && p.before >= keys && 2 * queries > keys;
  }
};

/// While a section's streams each start one tile, a worker takes `kLagSteps`.
int section_for(const Problem& p, const Kernel& kernel, int parts) {
  const Extent extent(p, kernel);
  const double steps =
      static_cast<double>(extent.blocks) * p.group() / (extent.is_triangular ? 2 : 1);
  const double streams =
      kLagSteps * workers_for(p, kernel) / chunks_of(p, kernel) / (steps + parts);
  return std::max(static_cast<int>(streams), kLeastSection);
}

TileMap tile_map_for(const Problem& p) {
  const View<4>& sorted = p.block_mask ? p.block_mask.blocks : p.mask ? p.mask : p.bias;
  if (!sorted) return {};
  const bool has_bits = p.block_mask.partial_blocks > 0;
  return {.sequences = sorted.strides[0] == 0 ? 1 : p.batch,
          .heads = sorted.strides[1] == 0 ? 1 : p.heads,
          .spans = sorted.strides[2] == 0 && !has_bits ? 1 : ceil_div(p.max_queries, kSpanQueries),
          .words_per_span = ceil_div(p.max_keys, 32 * kColumnKeys)};
}

}  // namespace

int best_parts(const Problem& p, const Kernel& kernel) {
  // The parts decide the order of the sums, so the batch must have no say in them.
  if (p.batch_invariant) return 1;
  const Extent extent(p, kernel);
  const int64_t blocks = extent.blocks;
  const double workers = 1.0 * workers_for(p, kernel) / chunks_of(p, kernel);

  const auto steps_with = [&](int parts) {
    const auto longest = static_cast<double>(ceil_div<int64_t>(blocks, parts) * p.group());
    const double extra = kTileSteps + (parts > 1 ? kPartSteps : 0);
    const double waves = static_cast<double>(extent.tiles * parts) / workers;
    const double busiest = extent.is_triangular
                               ? std::max(longest + extra, waves * (longest / 2 + extra))
                               : std::ceil(waves) * (longest + extra);
    return busiest + kPartSteps * (parts - 1);
  };
  int best = static_cast<int>(clamp<int64_t>(
      ceil_div(blocks * kernel.queries * p.group(), kMostRowsInASum), 1, kMostParts));
  for (int parts = best + 1; parts <= std::min<int64_t>(blocks, kMostParts); ++parts) {
    // A near tie is not worth the workspace.
    if (steps_with(parts) < 0.95 * steps_with(best)) best = parts;
  }
  return best;
}

BiasSum::BiasSum(const BackwardProblem& p, int block_side, int workers, Arena& arena)
    : side(block_side) {
  const int extents[4] = {p.batch, p.heads, p.max_queries, p.max_keys};
  for (int axis = 0; axis < 4; ++axis) {
    const int unit = axis < 2 ? 1 : side;
    blocks[axis] = ceil_div(p.bias_shape[axis], unit);
    members[axis] = p.bias_shape[axis] == 1 ? ceil_div(extents[axis], unit) : 1;
  }
  // Fill the GPU once, or a few times where once would leave much of it idle.
  const auto fill = [&](int64_t count) {
    const int64_t total = count * std::max(block_count(), 1);
    return static_cast<double>(total) / static_cast<double>(round_up<int64_t>(total, workers));
  };
  for (int count = 2; count <= std::min<int64_t>(member_count(), workers); ++count) {
    if (fill(parts) < 0.9 && fill(count) > fill(parts)) parts = count;
  }
  has_partials = parts > 1 || p.bias_shape[2] == 1 || p.bias_shape[3] == 1;
  if (has_partials) partials = arena.take<float>(int64_t{parts} * block_count() * side * side);
}

Pipeline::Pipeline(const BackwardProblem& p, const Kernels& kernels, int parts, Arena& arena)
    : kernels_(kernels), has_scores_(p.batch > 0 && p.max_queries > 0 && p.max_keys > 0) {
  job_.problem = p;
  if (!has_scores_) kernels_.for_bias = bias_kernel(p.q.dtype);
  lay_out_rows(arena);
  over_keys_ = deal_for(kernels.over_keys, true, parts);
  careful_ = deal_for(kernels.careful, true, 1);
  if (kernels.over_queries.function != nullptr) {
    over_queries_ = deal_for(kernels.over_queries, false, 1);
  }
  lay_out_sums(arena);
  if (p.d_bias) {
    bias_sum_ = {p, kernels_.for_bias.queries, workers_for(p, kernels_.for_bias), arena};
  }
}

Deal Pipeline::deal_for(const Kernel& kernel, bool owns_keys, int parts) const {
  const Problem& p = job_.problem;
  const Blocks blocks = owns_keys ? Blocks(p, p.kv_offsets, p.k, kernel.keys)
                                  : Blocks(p, p.q_offsets, p.q, kernel.queries);
  const int heads = owns_keys ? p.kv_heads : p.heads;
  return {.blocks = blocks,
          .heads = heads,
          .streams = blocks.offsets ? heads : p.batch * heads,
          .tiles_per_stream = blocks.offsets ? blocks.count : blocks.per_sequence,
          .section = section_for(p, kernel, parts),
          .chunks = chunks_of(p, kernel),
          .parts = parts};
}

void Pipeline::lay_out_rows(Arena& arena) {
  const BackwardProblem& p = job_.problem;
  job_.query_blocks = Blocks(p, p.q_offsets, p.q, kernels_.over_keys.queries);
  job_.rows = (job_.query_blocks.count + 1) * job_.query_blocks.size;
  const int64_t rows = int64_t{p.heads} * job_.rows;
  job_.flags = arena.take<Flags>(1);
  job_.log2_sums = arena.take<float>(rows + kSlackRows);
  job_.deltas = arena.take<float>(rows + kSlackRows);
  job_.maxes = arena.take<float>(p.bias ? rows + kSlackRows : 0);
  job_.is_coarse = arena.take<uint8_t>(p.bias ? rows / kSpanQueries : 0);
  job_.sink_terms = arena.take<float>(p.d_sinks ? rows / kSpanQueries : 0);
  job_.span_keys = arena.take<SpanKeys>(job_.spans());
  if (has_scores_) job_.tile_map = tile_map_for(p);
  job_.tile_map.words = arena.take<Columns>(job_.tile_map.size());
}

void Pipeline::lay_out_sums(Arena& arena) {
  const Problem& p = job_.problem;
  const int64_t rows = int64_t{p.heads} * job_.rows;
  const int channels = std::max(careful_.chunks * kernels_.careful.channels,
                                kernels_.over_queries.function == nullptr
                                    ? over_keys_.chunks * kernels_.over_keys.channels
                                    : 0);
  job_.query_sums = arena.take<float>(p.max_keys > kColumnKeys ? rows * channels : 0);
  // A warp's 16 keys have two turns, for dK and dV.
  const int64_t key_turns =
      over_keys_.parts == 1
          ? 0
          : int64_t{over_keys_.tickets()} / over_keys_.parts * over_keys_.blocks.size / 8;
  over_keys_.key_sums = arena.take<float>(key_turns * 16 * kernels_.over_keys.channels);

  job_.counters = arena.take<int>(0);
  const size_t start = arena.used();
  for (Deal* deal : {&over_keys_, &careful_}) {
    deal->next_ticket = arena.take<int>(1);
    deal->query_turns = arena.take<int>(deal->chunks * rows / kSpanQueries);
  }
  over_keys_.key_turns = arena.take<int>(key_turns);
  job_.counter_count = static_cast<int64_t>((arena.used() - start) / sizeof(int));
}

void Pipeline::queue(const Context& context) const {
  const BackwardProblem& p = job_.problem;
  const DeviceScope scope(p.device);
  Job job = job_;
  job.fault_flag = fault_flag(p.device);
  if (job.tile_map) queue_tile_map(job, context);
  queue_row_terms(job, context);
  if (p.bias) queue_coarse_rows(job, context);
  if (has_scores_) {
    queue_tiles(kernels_.over_keys, over_keys_, false, context);
    if (kernels_.over_queries.function != nullptr) {
      queue_tiles(kernels_.over_queries, over_queries_, false, context);
    }
    queue_tiles(kernels_.careful, careful_, true, context);
  }
  queue_zeros(job, !has_scores_, context);
  if (p.d_sinks) queue_sink_gradient(job, context);
  if (p.d_bias && bias_sum_.block_count() > 0) {
    queue_kernel(kernels_.for_bias, job, bias_sum_.parts * bias_sum_.block_count(), context);
    if (bias_sum_.has_partials) queue_partials({job, bias_sum_}, context);
  }
}

void Pipeline::queue_tiles(const Kernel& kernel, const Deal& deal, bool is_careful,
                           const Context& context) const {
  Job job = job_;
  job.deal = deal;
  job.is_careful = is_careful;
  const int most = kernel.is_persistent ? workers_for(job.problem, kernel) : kMaxCount;
  queue_kernel(kernel, job, std::min(deal.tickets(), most), context);
}

void Pipeline::queue_kernel(const Kernel& kernel, const Job& job, int blocks,
                            const Context& context) const {
  const Grid grid{blocks, kernel.threads, kernel.shared_bytes, kernel.cluster};
  const Arguments arguments{job, bias_sum_};
  if (kernel.launch != nullptr) return kernel.launch(kernel, arguments, grid, context);
  launch(kernel.function, &arguments, grid, job.problem.device, context);
}

}  // namespace foveal::cuda::backward
