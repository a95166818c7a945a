#include <algorithm>
#include <array>

#include "core/fail.hpp"
#include "cuda/sm90/routes.hpp"
#include "cuda/sm90/wide/arguments.hpp"

namespace foveal::cuda::sm90::wide {
namespace {

constexpr int kMaxTeam = 2;
/// TMA is too slow for shorter runs of keys.
constexpr int kLeastBoxKeys = 8;
/// The share of the tensor cores' peak, by team.
constexpr std::array kEfficiency{0.0, 0.62, 0.7};

bool is_mixed(const Rows& rows) { return rows.dtype == DType::fp8_bf16; }

bool gathers(const Problem& p) {
  return p.lists_keys() || is_mixed(p.k) || box_keys(p, kKeys) < kLeastBoxKeys;
}

bool shares_all_values(const Problem& p) {
  const auto are_the_same = [](const Rows& k, const Rows& v) {
    return v.data == k.data && v.outer_stride == k.outer_stride &&
           v.token_stride == k.token_stride && v.head_stride == k.head_stride &&
           v.scales.data == k.scales.data && std::ranges::equal(v.scales.strides, k.scales.strides);
  };
  return shares_values(p) && are_the_same(p.k, p.v) && are_the_same(p.extra.k, p.extra.v);
}

/// The length of each query's list: its extra keys, and its `indices` or else its window.
int64_t listed_places(const Problem& p) {
  const int64_t window =
      std::min<int64_t>(p.before, p.max_keys) + std::min<int64_t>(p.after, p.max_keys) + 1;
  return p.extra.index_count + (p.indices ? p.index_count : std::min<int64_t>(window, p.max_keys));
}

/// With listed keys, the scheduler deals out the places in each query's list as if they were keys.
Problem as_scheduled(Problem p) {
  if (!p.lists_keys()) return p;
  p.max_keys = static_cast<int>(listed_places(p));
  p.kv_offsets = p.kv_lengths = p.q_starts = {};
  p.page_table = {};
  p.key_ranges = {};
  p.before = p.after = kUnbounded;
  return p;
}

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
      .channel_parts = kHalves};
}

int most_team(const Problem& p) { return gathers(p) ? 1 : kMaxTeam; }

bool transforms_output(const Problem& p) {
  const OutRotation& r = p.out_rotation;
  const auto is_plain = [&](const View<3>& table) {
    return table.dtype == DType::f32 && table.strides[2] == sizeof(float);
  };
  const bool can_turn =
      r.pairs == kRotaryPairs && p.dv % kHalfChannels == 0 && is_plain(r.cos) && is_plain(r.sin);
  return (r.pairs == 0 || can_turn) &&
         (!is_quantized(p.out.dtype) || p.dv % kFp8OutputChannels == 0) && !misfit("out", p.out);
}

/// `misfit`, with what only this kernel takes.
Refusal misfit_here(Problem p) {
  if (is_mixed(p.k) != is_mixed(p.v)) return "it reads fp8_bf16 only as both k and v";
  if (p.extra && (p.extra.k.dtype != p.k.dtype || p.extra.v.dtype != p.v.dtype)) {
    return "it needs the dtypes of k and v in extra too";
  }
  for (const auto& [label, rows] :
       {std::pair{"k", &p.k}, {"v", &p.v}, {"extra's k", &p.extra.k}, {"extra's v", &p.extra.v}}) {
    if (Refusal reason = misfit(label, *rows)) return reason;
    if (!is_mixed(*rows)) continue;
    if (p.q.dtype != DType::bf16 || p.d != kMaxDv || p.dv != kMaxDv) {
      return fmt::format("it reads fp8_bf16 only for bf16 queries of head size {}", kMaxDv);
    }
    if (rows->data != nullptr && rows->scales.strides[3] != 1)
      return "it needs adjacent scale bytes";
    *rows = p.q;
  }
  return misfit(p);
}

Refusal declines(const Problem& p) {
  if (Refusal reason = misfit_here(p)) return reason;
  if (p.extra && listed_places(p) > kMaxCount)
    return fmt::format("it takes at most {} keys a query", kMaxCount);
  if (p.d > kMaxD || p.dv > kMaxDv) {
    return fmt::format("it needs head sizes up to {} and {}, not {} and {}", kMaxD, kMaxDv, p.d,
                       p.dv);
  }
  if (p.lists_keys() && (p.alibi || p.bias || p.mask))
    return "it takes no alibi, bias or mask with indices or extra";
  if (find_kernel(p.q.dtype, gathers(p), p.transforms_output()).function == nullptr)
    return "this build has only a sample of its kernels";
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

/// A gathering kernel needs no maps of the keys, whose format TMA may not know.
Arguments describe_for(const Problem& p, const Schedule& schedule, bool gathers) {
  Problem described = p;
  if (gathers) described.k.outer_count = described.v.outer_count = 0;
  Arguments arguments = describe(described, schedule, box_keys(p, kKeys));
  arguments.problem = p;
  return arguments;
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
  const Kernel kernel = find_kernel(p.q.dtype, gathers(source), p.transforms_output());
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
