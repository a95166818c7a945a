#include "webgpu/routes.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "webgpu/families.hpp"
#include "webgpu/gpu.hpp"

namespace foveal::webgpu {
namespace {

/// Under `batch_invariant` the splits begin at multiples of this.
constexpr int kInvariantSplitKeys = 1024;
/// Fewer keys are not worth a partial result's way through memory.
constexpr int kFewestSplitKeys = 128;
// These two are round numbers that only rank routes, and no script fits them.
constexpr double kDispatchSeconds = 3e-6;
/// Up to here materialized scores stay in a cache, where a softmax pass costs little.
constexpr double kCachedScoreBytes = 16 << 20;

double tile_count(const Problem& p, const Tiling& tiling) {
  const double mean = static_cast<double>(p.query_tokens()) / std::max(p.batch, 1);
  const double queries = std::min<double>(p.expected_queries, mean);
  return std::ceil(queries * p.group() / tiling.scheme.grid.tile_rows) * p.batch * p.kv_heads;
}

/// An f32 sum drops the terms below 2^-24 of itself, as those after a dominant key can be. One over
/// more keys than this would lose the accuracy that the result's dtype is promised.
int64_t most_keys_per_sum(DType query) {
  if (query == DType::f32) return 4096;
  return query == DType::f16 ? 8192 : 65536;
}

int fewest_splits(const Problem& p, const Tiling& tiling) {
  if (p.batch_invariant) {
    return ceil_div(std::max({p.max_keys, p.index_count, p.extra.index_count, 1}),
                    kInvariantSplitKeys);
  }
  const int64_t most_keys = most_keys_per_sum(p.q.dtype) * tiling.sums;
  return static_cast<int>(std::max<int64_t>(ceil_div(keys_per_row(p), most_keys), 1));
}

int most_splits(const Problem& p, const Tiling& tiling) {
  const int keys = std::max(kFewestSplitKeys, tiling.scheme.grid.step_keys);
  return static_cast<int>(std::max<int64_t>(keys_per_row(p) / keys, fewest_splits(p, tiling)));
}

/// As many as fill the device.
int splits_for(const Problem& p, const Tiling& tiling) {
  if (p.batch_invariant) return fewest_splits(p, tiling);
  const double threads =
      std::max(tile_count(p, tiling), 1.0) * tiling.scheme.grid.slices * tiling.threads;
  const auto filling =
      static_cast<int>(capacity_of(facts_of(p.device)).threads / threads + tiling.spare_splits);
  return clamp(filling, fewest_splits(p, tiling), most_splits(p, tiling));
}

double seconds_for(const Problem& p, const Tiling& tiling) {
  const Capacity capacity = capacity_of(facts_of(p.device));
  const Scheme& scheme = tiling.scheme;
  const double keys =
      static_cast<double>(round_up<int64_t>(keys_per_row(p), scheme.grid.step_keys));
  const double scores = tile_count(p, tiling) * scheme.grid.tile_rows * keys;
  // A fused kernel computes the scores anew for each slice of the output.
  const int scorings = scheme.scores == Scores::fused ? scheme.grid.slices : 1;
  const double arithmetic =
      2 * scores * (scorings * p.d + tiling.channels) / (scheme.efficiency * capacity.flops);
  if (scheme.scores == Scores::fused) return kDispatchSeconds + arithmetic;
  const bool is_cached = 4 * scores <= kCachedScoreBytes;
  // The scores' trips through memory are set so that a separate softmax pass wins while they stay
  // in a cache, and a folded one beyond that.
  const int trips = (scheme.scores == Scores::folded) == is_cached ? 4 : 2;
  return 3 * kDispatchSeconds + arithmetic + trips * 4 * scores / capacity.bytes_per_second;
}

/// A family's part of the `Route` structure.
template <const Family& F>
struct Functions {
  static std::vector<Tiling> tilings(const Problem& p) { return F.tilings(p, facts_of(p.device)); }

  static Scheme scheme(const Problem& p, Variant variant) {
    const std::vector<Tiling> all = tilings(p);
    const auto tiling = std::ranges::find(all, variant.tile, &Tiling::tile);
    if (tiling == all.end()) bad_value("{} has no tile {} for this call", F.name, variant.tile);
    Scheme scheme = tiling->scheme;
    scheme.grid.splits = std::max(variant.splits, fewest_splits(p, *tiling));
    if (p.batch_invariant) scheme.grid.split_keys = kInvariantSplitKeys;
    return scheme;
  }

  static Refusal unavailable(Device device) {
    if (Refusal absence = absence_of(device)) return absence;
    return F.lacks(facts_of(device));
  }

  static Bid bid(const Problem& p, const Context& /*context*/) {
    if (Refusal reason = F.declines(p)) return {reason};
    const std::vector<Tiling> all = tilings(p);
    if (all.empty()) return {"none of its tiles fits this device"};
    const Tiling& usual = all.front();
    return {.seconds = seconds_for(p, usual), .variant = Variant{usual.tile, splits_for(p, usual)}};
  }

  static std::vector<Variant> variants(const Problem& p, const Context& /*context*/) {
    std::vector<Variant> all;
    for (const Tiling& tiling : tilings(p)) {
      const int usual = splits_for(p, tiling);
      for (const int wanted : {usual, usual / 2, usual * 2}) {
        const Variant variant{tiling.tile,
                              clamp(wanted, fewest_splits(p, tiling), most_splits(p, tiling))};
        if (std::ranges::find(all, variant) == all.end()) all.push_back(variant);
      }
    }
    return all;
  }

  static size_t bytes(const Problem& p, Variant variant, const Context& /*context*/) {
    return workspace_bytes(p, scheme(p, variant));
  }

  static void launch(const Problem& p, Variant variant, std::byte* workspace,
                     const Context& /*context*/) {
    attend(p, scheme(p, variant), workspace);
  }
};

template <const Family& F>
Route route() {
  using Of = Functions<F>;
  return {.name = F.name,
          .summary = F.summary,
          .evidence = F.evidence,
          .serves = F.serves,
          .wrappers = {kOutputPass},
          .unavailable = Of::unavailable,
          .bid = Of::bid,
          .variants = Of::variants,
          .workspace_bytes = Of::bytes,
          .launch = Of::launch};
}

}  // namespace

std::span<const Route> routes() {
  static const std::array all{route<kDecode>(), route<kShort>(),     route<kNarrow>(),
                              route<kFlash>(),  route<kBroadcast>(), route<kMaterialized>(),
                              route<kFolded>(), route<kMatrix>(),    route<kMaterializedMatrix>(),
                              route<kScalar>()};
  return all;
}

}  // namespace foveal::webgpu
