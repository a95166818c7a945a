#include <algorithm>
#include <array>

#include "cuda/sm90/routes.hpp"
#include "cuda/sm90/wide/arguments.hpp"
#include "cuda/sm90/wide/rules.hpp"

namespace foveal::cuda::sm90::wide {
namespace {

constexpr int kMaxTeam = 2;
/// The share of the tensor cores' peak, by team.
constexpr std::array kEfficiency{0.0, 0.62, 0.7};

/// `Variant::tile` is the team.
TileShape tile_shape(const Problem& p, int team) {
  const double flops = 2.0 * kSlabRows * kKeys * (std::max(p.d, kMaxDv) + kMaxDv);
  const double bytes = 2.0 * kKeys * (p.d + (shares_values(p) ? 0 : p.dv)) / team;
  const int alignment = p.page_table && !gathers(p) ? box_keys(p, kKeys) : 1;
  return {
      .slab_rows = kSlabRows,
      .slabs = team,
      .block_keys = kKeys,
      .key_alignment = alignment,
      .workers = gpu(p.device).multiprocessors / team,
      .block_seconds = std::max(flops / (kEfficiency.at(team) * kFlopRate), bytes / kBusyLoadRate),
      .tile_seconds = 2.5e-6,
      .memory_share = 1,
      .most_queries = p.lists_keys() ? 1 : kMaxCount,
      .channel_parts = kHalves,
      .has_equal_tiles = p.lists_keys()};
}

int most_team(const Problem& p) { return gathers(p) ? 1 : kMaxTeam; }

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

std::pair<double, Variant> best_variant(const Problem& p) {
  std::pair<double, Variant> best{kInfinity, {}};
  for (int team = 1; team <= most_team(p); ++team) {
    const auto [seconds, splits] = estimate(as_scheduled(p), tile_shape(p, team));
    if (seconds < best.first) best = {seconds, {team, splits}};
  }
  return best;
}

std::vector<Variant> variants(const Problem& p, const Context& /*context*/) {
  std::vector<Variant> all;
  for (int team = 1; team <= most_team(p); ++team) {
    for (const int splits : split_choices(as_scheduled(p), tile_shape(p, team)))
      all.push_back({team, splits});
  }
  return all;
}

size_t workspace_bytes(const Problem& p, Variant variant, const Context& /*context*/) {
  return schedule_bytes(as_scheduled(p), tile_shape(p, variant.tile), variant.splits);
}

void launch_variant(const Problem& source, Variant variant, std::byte* workspace,
                    const Context& context) {
  const DeviceScope scope(source.device);
  const Problem p = as_scheduled(source);
  const int team = variant.tile;
  const Schedule schedule =
      begin_schedule(p, tile_shape(source, team), variant.splits, workspace, context);
  const WideArguments arguments{describe_for(p, schedule, gathers(source)), team,
                                shares_all_values(p), !has_plain_scores(p), source};
  const Kernel kernel = kernel_for(source);
  launch(kernel.function, &arguments,
         {schedule.workers * team, kernel.threads, kernel.shared_bytes, team}, p.device, context);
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
          .cost = [](const Problem& p, const Context&) { return wide::best_variant(p).first; },
          .choose = [](const Problem& p, const Context&) { return wide::best_variant(p).second; },
          .variants = wide::variants,
          .workspace_bytes = wide::workspace_bytes,
          .launch = wide::launch_variant,
          .reads_extra = true,
          .reads_scale_bytes = true,
          .transforms_output = wide::transforms_output};
}

}  // namespace foveal::cuda::sm90
