#include <algorithm>
#include <array>

#include "cuda/schedule/route.hpp"
#include "cuda/sm90/routes.hpp"
#include "cuda/sm90/wide/arguments.hpp"
#include "cuda/tma/wide_rules.hpp"

namespace foveal::cuda::sm90::wide {
namespace {

/// The share of the tensor cores' peak, by cluster.
constexpr std::array kEfficiency{0.0, 0.62, 0.7};
/// A block by itself is bound by memory, which prefers to be read a few whole rows at a time.
constexpr int kStreamedBoxKeys = 32;

Kernel kernel_for(const Problem& p) {
  Loads loads = gathers(p) ? Loads::rows : Loads::boxes;
  if (p.k.dtype == DType::fp8_bf16) loads = Loads::mixed_rows;
  return find_kernel(p.q.dtype, loads, p.transforms_output());
}

/// `Variant::tile` is the size of the cluster.
struct Kernels : ScheduledKernels {
  static Refusal declines(const Problem& p) { return beyond_limits(p); }
  static Problem as_scheduled(const Problem& p) { return cuda::wide::as_scheduled(p); }

  static std::vector<int> tiles(const Problem& p) {
    if (kernel_for(p).function == nullptr) return {};
    if (gathers(p)) return {1};
    return {1, 2};
  }

  static TileShape tile_shape(const Problem& p, int cluster_size) {
    const double flops = 2.0 * kSlabRows * kKeys * (std::max(p.d, kMaxDv) + kMaxDv);
    const double bytes = 2.0 * kKeys * (p.d + (shares_values(p) ? 0 : p.dv)) / cluster_size;
    const int alignment =
        p.page_table && !gathers(p) ? box_keys(p, cluster_size == 1 ? kStreamedBoxKeys : kKeys) : 1;
    return {.slab_rows = kSlabRows,
            .slabs = cluster_size,
            .block_keys = kKeys,
            .key_alignment = alignment,
            .workers = gpu(p.device).multiprocessors / cluster_size,
            .block_seconds =
                std::max(flops / (kEfficiency.at(cluster_size) * kFlopRate), bytes / kBusyLoadRate),
            .tile_seconds = 2.5e-6,
            .memory_share = 1,
            .most_queries = p.lists_keys() ? 1 : kMaxCount,
            .channel_parts = kHalves,
            .has_equal_tiles = p.lists_keys(),
            .streaming_jobs = 2,
            .can_split_evenly = true};
  }

  static void launch(const Problem& source, int cluster_size, const Schedule& schedule,
                     const Context& context) {
    const Problem p = as_scheduled(source);
    const TmaArguments described =
        gathers(source)
            ? describe_for_gathering(p, schedule)
            : describe(p, schedule, box_keys(p, cluster_size == 1 ? kStreamedBoxKeys : kKeys));
    const WideArguments arguments{described, cluster_size, shares_all_values(p),
                                  !has_plain_scores(p), source};
    const Kernel kernel = kernel_for(source);
    cuda::launch(
        kernel.function, &arguments,
        {schedule.workers * cluster_size, kernel.threads, kernel.shared_bytes, cluster_size},
        p.device, context);
    finish_schedule(p, schedule, context);
  }
};

}  // namespace
}  // namespace foveal::cuda::sm90::wide

namespace foveal::cuda::sm90 {

Route wide_route() {
  return scheduled_route<wide::Kernels>(
      {.name = "cuda.sm90.wide",
       .summary = "TMA and wgmma for head sizes above 256, shared keys and values, and indices",
       .evidence = Evidence::hardware,
       .serves = kMasksAndScores | kBlockMask | kRaggedBatches | kTreeMask | kBatchInvariance |
                 kListedKeys | kOutputTransforms | Features{Feature::fp8_bf16},
       .wrappers = {kOutputPassUnless<cuda::wide::transforms_output>},
       .unavailable = unavailable});
}

}  // namespace foveal::cuda::sm90
