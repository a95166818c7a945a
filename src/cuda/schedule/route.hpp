// Makes a route of a family of kernels that take their work from the scheduler. Its variants are
// each of the family's tiles with some splits of the keys.
#pragma once

#include <algorithm>

#include "core/fail.hpp"
#include "core/route.hpp"
#include "cuda/runtime/runtime.hpp"
#include "cuda/schedule/schedule.hpp"

namespace foveal::cuda {

/// A family derives from this, and adds these static functions:
///
///     Refusal declines(p)                       what its features leave unsaid
///     std::vector<int> tiles(p)                 the `Variant::tile`s that this build has for p
///     TileShape tile_shape(p, tile)
///     void launch(p, tile, schedule, context)   the kernel, then `finish_schedule`
struct ScheduledKernels {
  /// The problem whose rows and keys the scheduler deals out.
  static const Problem& as_scheduled(const Problem& p) { return p; }
  /// Corrects the scheduler's estimate.
  static double seconds(double estimated) { return estimated; }
};

/// `route`, with its bid, variants, workspace and launch filled in.
template <class Kernels>
Route scheduled_route(Route route) {
  route.bid = [](const Problem& p, const Context&) -> Bid {
    if (Refusal reason = Kernels::declines(p)) return {reason};
    const std::vector<int> tiles = Kernels::tiles(p);
    if (tiles.empty()) return {"this build has only a sample of its kernels"};
    if (Refusal reason = too_many_rows(p)) return {reason};
    const Problem& scheduled = Kernels::as_scheduled(p);
    Bid best{.seconds = kInfinity, .variant = Variant{tiles.front()}};
    for (const int tile : tiles) {
      const auto [seconds, splits] = estimate(scheduled, Kernels::tile_shape(p, tile));
      if (seconds < best.seconds) best = {.seconds = seconds, .variant = Variant{tile, splits}};
    }
    best.seconds = Kernels::seconds(best.seconds);
    return best;
  };
  route.variants = [](const Problem& p, const Context&) {
    const Problem& scheduled = Kernels::as_scheduled(p);
    std::vector<Variant> all;
    for (const int tile : Kernels::tiles(p)) {
      for (const int splits : split_choices(scheduled, Kernels::tile_shape(p, tile))) {
        all.push_back({tile, splits});
      }
    }
    return all;
  };
  route.workspace_bytes = [](const Problem& p, Variant variant, const Context&) {
    return schedule_bytes(Kernels::as_scheduled(p), Kernels::tile_shape(p, variant.tile),
                          variant.splits);
  };
  route.launch = [](const Problem& p, Variant variant, std::byte* workspace,
                    const Context& context) {
    const DeviceScope scope(p.device);
    const Schedule schedule =
        begin_schedule(Kernels::as_scheduled(p), Kernels::tile_shape(p, variant.tile),
                       variant.splits, workspace, context);
    Kernels::launch(p, variant.tile, schedule, context);
  };
  return route;
}

/// Why a decode route, which is meant for up to `most` rows of each key head, declines a problem.
/// Packed sequences have at least one query each as a rule, which bounds the longest of them.
inline Refusal too_long_for_decoding(const Problem& p, int most) {
  const int longest =
      p.q_offsets ? std::min(p.expected_queries, p.q.token_count - p.batch + 1) : p.max_queries;
  if (int64_t{longest} * p.group() <= most) return std::nullopt;
  return fmt::format("it takes at most {} query rows for each key head", most);
}

/// The output pass, for kernels that do without it where `Fuses(p)`. The passes of `qkv_bias` have
/// to come first, so nothing is fused with those.
template <bool (*Fuses)(const Problem&)>
inline constexpr Wrapper kOutputPassUnless{
    kOutputTransforms, [](const Problem& p, Arena& arena) {
      return p.transforms_output() && !p.qkv_bias && Fuses(p) ? nullptr : output_pass(p, arena);
    }};

}  // namespace foveal::cuda
