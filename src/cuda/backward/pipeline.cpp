#include "cuda/backward/pipeline.hpp"

#include <algorithm>

#include "cuda/backward/dealing.hpp"
#include "cuda/backward/passes.hpp"
#include "cuda/runtime/faults.hpp"

namespace foveal::cuda::backward {
namespace {

/// Kernels may read the terms of a whole block from any span on.
constexpr int kSlackRows = 128;

TileMap tile_map_for(const Problem& p) {
  const View<4>& sorted = p.block_mask ? p.block_mask.blocks : p.mask ? p.mask : p.bias;
  // A map of a mask that is the same for all keys could be far larger than the mask.
  if (!sorted || sorted.strides[3] == 0) return {};
  const int group = sorted.strides[1] == 0 ? p.heads
                    : p.block_mask         ? p.block_mask.block_heads.value()
                                           : 1;
  return {
      .sequences = sorted.strides[0] == 0 ? 1 : p.batch,
      .heads = p.heads / group,
      .spans = sorted.strides[2] == 0 && !p.block_mask ? 1 : ceil_div(p.max_queries, kSpanQueries),
      .words_per_span = ceil_div(p.max_keys, 32 * kColumnKeys),
      .group = group};
}

}  // namespace

Pipeline::Pipeline(const BackwardProblem& p, const Kernels& kernels, int parts, Arena& arena)
    : kernels_(kernels), has_scores_(p.batch > 0 && p.max_queries > 0 && p.max_keys > 0) {
  job_.problem = p;
  job_.scores = kernels.over_keys.scores;
  if (!has_scores_) kernels_.for_bias = bias_kernel(p.q.dtype);
  lay_out_rows(arena);
  over_keys_ = deal_for(p, kernels.over_keys, true, parts);
  careful_ = deal_for(p, kernels.careful, true, 1);
  if (kernels.over_queries.function != nullptr) {
    over_queries_ = deal_for(p, kernels.over_queries, false, 1);
  }
  lay_out_sums(arena);
  if (p.d_bias) {
    bias_sum_ = {p, kernels_.for_bias.queries, workers_for(p, kernels_.for_bias), arena};
  }
}

void Pipeline::lay_out_rows(Arena& arena) {
  const BackwardProblem& p = job_.problem;
  job_.query_blocks = Blocks(p, p.q_offsets, p.q, kernels_.over_keys.queries);
  job_.rows = (job_.query_blocks.count + 1) * job_.query_blocks.size;
  const int64_t rows = int64_t{p.heads} * job_.rows;
  job_.flags = arena.take<Flags>(1);
  job_.log2_sums = arena.take<float>(rows + kSlackRows);
  job_.deltas = arena.take<float>(rows + kSlackRows);
  job_.maxes = arena.take<float>(rows + kSlackRows);
  job_.is_coarse = arena.take<uint8_t>(rows / kSpanQueries);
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
  if (has_scores_) {
    queue_coarse_rows(job, context);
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
