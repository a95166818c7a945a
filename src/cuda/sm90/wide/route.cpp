#include <algorithm>
#include <array>

#include "cuda/schedule/route.hpp"
#include "cuda/sm90/fp8_rules.hpp"
#include "cuda/sm90/routes.hpp"
#include "cuda/sm90/wide/arguments.hpp"
#include "cuda/tma/wide_rules.hpp"

namespace foveal::cuda::sm90::wide {
namespace {

/// The share of the tensor cores' peak, by cluster.
constexpr std::array kEfficiency{0.0, 0.62, 0.7};
/// A block by itself is bound by memory, which prefers to be read a few whole rows at a time.
constexpr int kStreamedBoxKeys = 32;

/// What is left of that share while the accumulators also widen fp8.
constexpr double kWideningShare = 0.49;

bool is_fp8(const Problem& p) { return p.k.dtype == DType::fp8 || p.k.dtype == DType::fp8_ds_mla; }

Kernel kernel_for(const Problem& p, bool shares_prefixes = false) {
  Loads loads = gathers(p) ? Loads::rows : Loads::boxes;
  if (p.k.dtype == DType::fp8_bf16) loads = Loads::mixed_rows;
  if (is_fp8(p)) loads = Loads::fp8_rows;
  const Extras extras = p.transforms_output() ? Extras::transforms : Extras::none;
  return find_kernel(p.q.dtype, loads, shares_prefixes ? Extras::shares_prefixes : extras);
}

bool fuses_output(const Problem& p) { return !is_fp8(p) && transforms_output(p); }

/// A group's rows have no positions of their own.
bool can_share_prefixes(const Problem& p) {
  const bool goes_by_position = p.alibi || p.bias || p.mask || p.block_mask || p.tree_mask;
  return !goes_by_position && !p.transforms_output() && kernel_for(p, true).function != nullptr;
}

Refusal beyond_fp8_limits(Problem p) {
  if (Refusal reason = misfit_codes(p)) return reason;
  if (p.extra || !shares_coded_values(p) || (p.d != kMaxDv && p.d != kMaxD)) {
    return fmt::format("it reads fp8 only at head size {} or {}, with v a view of k and no extra",
                       kMaxDv, kMaxD);
  }
  if (!has_head_scale(p, p.k) && (p.q.dtype != DType::bf16 || !has_row_scales(p.k, p.d)))
    return "it takes scales for a row, or for each 128 channels, and only under bf16 queries";
  // For a single key a scale for each token is one for each head, so a length would pick the bits.
  // And listed keys are scheduled as if they were all of one sequence.
  if ((p.batch_invariant || p.indices) && p.k.scales && !p.page_table)
    return "with indices or under batch_invariant it takes a scaled cache only if it is paged";
  p.k = p.v = p.q;
  return beyond_limits(p);
}

/// `Variant::tile` is the size of the cluster.
struct Kernels : ScheduledKernels {
  static Refusal declines(const Problem& p) {
    return is_fp8(p) ? beyond_fp8_limits(spelled_out(p)) : beyond_limits(p);
  }
  static Problem as_scheduled(const Problem& p) { return cuda::wide::as_scheduled(p); }

  static std::vector<int> tiles(const Problem& p) {
    if (kernel_for(p).function == nullptr) return {};
    if (gathers(p)) return {1};
    return {1, 2};
  }

  static TileShape tile_shape(const Problem& p, int cluster_size) {
    const double flops = 2.0 * kSlabRows * kKeys * (std::max(p.d, kMaxDv) + kMaxDv);
    const double bytes =
        (is_fp8(p) ? 1.0 : 2.0) * kKeys * (p.d + (shares_values(p) ? 0 : p.dv)) / cluster_size;
    const double efficiency = kEfficiency.at(cluster_size) * (is_fp8(p) ? kWideningShare : 1);
    const int alignment =
        p.page_table && !gathers(p) ? box_keys(p, cluster_size == 1 ? kStreamedBoxKeys : kKeys) : 1;
    return {.slab_rows = kSlabRows,
            .slabs = cluster_size,
            .block_keys = kKeys,
            .key_alignment = alignment,
            .workers = gpu(p.device).multiprocessors / cluster_size,
            .block_seconds = std::max(flops / (efficiency * kFlopRate), bytes / kBusyLoadRate),
            .tile_seconds = 2.5e-6,
            .memory_share = 1,
            .most_queries = p.lists_keys() ? 1 : kMaxCount,
            .channel_parts = kHalves,
            .has_equal_tiles = p.lists_keys(),
            .streaming_jobs = 2,
            .can_split_evenly = true,
            .can_share_prefixes = cluster_size == 1 && can_share_prefixes(p)};
  }

  static void launch(const Problem& given, int cluster_size, const Schedule& schedule,
                     const Context& context) {
    const Problem source = spelled_out(given);
    const bool has_head_scales = is_fp8(source)
                                     ? has_head_scale(source, source.k)
                                     : !gathers(source) && (source.k.scales || source.v.scales);
    const Problem p = as_scheduled(source);
    const TmaArguments described =
        gathers(source)
            ? describe_for_gathering(p, schedule)
            : describe(p, schedule, box_keys(p, cluster_size == 1 ? kStreamedBoxKeys : kKeys));
    const WideArguments arguments{
        described,       cluster_size, shares_all_values(p), !has_plain_scores(p),
        has_head_scales, source};
    const Kernel kernel = kernel_for(source, bool{schedule.prefixes});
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
                 kListedKeys | kOutputTransforms | kDsMlaCache |
                 Features{Feature::fp8_cache, Feature::fp8_bf16},
       .wrappers = {kOutputPassUnless<wide::fuses_output>},
       .unavailable = unavailable});
}

}  // namespace foveal::cuda::sm90
