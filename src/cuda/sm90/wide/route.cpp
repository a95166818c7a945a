#include <algorithm>
#include <array>

#include "cuda/schedule/variants.hpp"
#include "cuda/sm90/routes.hpp"
#include "cuda/sm90/wide/arguments.hpp"
#include "cuda/tma/wide_rules.hpp"

namespace foveal::cuda::sm90::wide {
namespace {

/// The share of the tensor cores' peak, by cluster.
constexpr std::array kEfficiency{0.0, 0.62, 0.7};
/// A block by itself is bound by memory, which prefers to be read a few whole rows at a time.
constexpr int kStreamedBoxKeys = 32;

/// `Variant::tile` is the cluster.
TileShape tile_shape(const Problem& p, int cluster_size) {
  const double flops = 2.0 * kSlabRows * kKeys * (std::max(p.d, kMaxDv) + kMaxDv);
  const double bytes = 2.0 * kKeys * (p.d + (shares_values(p) ? 0 : p.dv)) / cluster_size;
  const int alignment = p.page_table && !gathers(p) ? box_keys(p, kKeys) : 1;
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
          .streaming_jobs = 2};
}

Kernel kernel_for(const Problem& p) {
  Loads loads = gathers(p) ? Loads::rows : Loads::boxes;
  if (p.k.dtype == DType::fp8_bf16) loads = Loads::mixed_rows;
  return find_kernel(p.q.dtype, loads, p.transforms_output());
}

Refusal declines(const Problem& p) {
  if (Refusal reason = beyond_limits(p)) return reason;
  if (kernel_for(p).function == nullptr) return "this build has only a sample of its kernels";
  return too_many_rows(p);
}

Tiles tiles_for(const Problem& p) {
  Tiles tiles{{1, tile_shape(p, 1)}};
  if (!gathers(p)) tiles.emplace_back(2, tile_shape(p, 2));
  return tiles;
}

Bid bid(const Problem& p) { return best_variant(as_scheduled(p), tiles_for(p)); }

std::vector<Variant> variants(const Problem& p, const Context& /*context*/) {
  return all_variants(as_scheduled(p), tiles_for(p));
}

size_t workspace_bytes(const Problem& p, Variant variant, const Context& /*context*/) {
  return schedule_bytes(as_scheduled(p), tile_shape(p, variant.tile), variant.splits);
}

void launch_variant(const Problem& source, Variant variant, std::byte* workspace,
                    const Context& context) {
  const DeviceScope scope(source.device);
  const Problem p = as_scheduled(source);
  const int cluster_size = variant.tile;
  const Schedule schedule =
      begin_schedule(p, tile_shape(source, cluster_size), variant.splits, workspace, context);
  const TmaArguments described =
      gathers(source)
          ? describe_for_gathering(p, schedule)
          : describe(p, schedule, box_keys(p, cluster_size == 1 ? kStreamedBoxKeys : kKeys));
  const WideArguments arguments{described, cluster_size, shares_all_values(p), !has_plain_scores(p),
                                source};
  const Kernel kernel = kernel_for(source);
  launch(kernel.function, &arguments,
         {schedule.workers * cluster_size, kernel.threads, kernel.shared_bytes, cluster_size},
         p.device, context);
  finish_schedule(p, schedule, context);
}

}  // namespace
}  // namespace foveal::cuda::sm90::wide

namespace foveal::cuda::sm90 {

Route wide_route() {
  return {.name = "cuda.sm90.wide",
          .summary = "TMA and wgmma for head sizes above 256, shared keys and values, and indices",
          .evidence = Evidence::hardware,
          .unavailable = unavailable,
          .declines = wide::declines,
          .cost = [](const Problem& p, const Context&) { return wide::bid(p).seconds; },
          .choose = [](const Problem& p, const Context&) { return wide::bid(p).variant; },
          .variants = wide::variants,
          .workspace_bytes = wide::workspace_bytes,
          .launch = wide::launch_variant,
          .reads_extra = true,
          .reads_scale_bytes = true,
          .transforms_output = cuda::wide::transforms_output};
}

}  // namespace foveal::cuda::sm90
