// Makes a route of each set of rules.
#include "cpu/routes.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "cpu/backward/route.hpp"
#include "cpu/launch.hpp"
#include "cpu/prices.hpp"
#include "cpu/rules.hpp"
#include "cpu/thread_pool.hpp"
#include "cpu/workspace.hpp"

namespace foveal::cpu {
namespace {

#ifdef __x86_64__
constexpr Evidence kEvidence = Evidence::hardware;
#elif defined(__aarch64__)
constexpr Evidence kEvidence = Evidence::emulated;
#else
constexpr Evidence kEvidence = Evidence::compiled;
#endif

/// A split of fewer keys does not pay for its merge.
constexpr int kKeysWorthASplit = 256;
/// Nor does a task of fewer rows pay for reading its keys once for each piece.
constexpr int kRowsWorthCutting = 256;
/// The partial rows that a choice of splits may keep in the workspace.
constexpr int64_t kMostSplitRows = 1 << 15;

/// Batch invariance leaves one way to split: a chunk each.
int invariant_splits(const Problem& p) {
  const int keys = p.indices ? p.index_count : p.max_keys;
  return std::max(1, ceil_div(keys, kChunkKeys));
}

template <class Rules>
struct RouteOf {
  static Schedule schedule(const Problem& p, Variant variant) {
    Schedule schedule = Rules::schedule(p, variant.tile);
    schedule.splits = Rules::kSplitsKeys && !p.extra ? std::max(variant.splits, 1) : 1;
    if (p.batch_invariant && schedule.splits > 1) schedule.splits = invariant_splits(p);
    if (variant.threads <= 1) return schedule;
    const int64_t row_blocks = schedule.most_row_blocks(p);
    schedule.tapers =
        row_blocks == 1 && schedule.splits >= 4 * variant.threads && !p.batch_invariant;
    if (Rules::kCutsTail && schedule.splits == 1 && row_blocks >= int64_t{2} * variant.threads &&
        schedule.queries * schedule.members >= kRowsWorthCutting) {
      schedule.tail_row_blocks = variant.threads;
    }
    return schedule;
  }

  static Bid bid(const Problem& p, const Context& context) {
    if (Refusal reason = Rules::declines(p)) return {reason};
    Bid bid{.seconds = seconds_when_full(p, Rules::prices(p))};
    if (threads_worth(bid.seconds, pool_of(context).size()) == 1) bid.variant = Variant{};
    return bid;
  }

  /// When the last thread is done. Small tasks share out evenly, but fetch each key more often.
  static double seconds_with(const Problem& p, const Prices& prices, const Schedule& cut,
                             int threads) {
    const double keys = std::ceil(static_cast<double>(keys_per_query(p, p.max_keys)) / cut.splits);
    const double channels = p.d + p.dv;
    // Memory gives a few heads of each token more slowly than all of them.
    const double fetch = prices.fetch * (cut.kv_heads + 1) * channels;
    const double task = kSecondsPerTask +
                        cut.rows() * (prices.row + (cut.splits > 1 ? kSecondsPerCombine : 0)) +
                        keys * (fetch + cut.rows() * (channels * prices.product + prices.score));
    const int64_t rounds = ceil_div<int64_t>(cut.most_row_blocks(p) * cut.splits, threads);
    // Tasks and cores differ in speed, so the threads never end together.
    const double last = cut.tapers || cut.tail_row_blocks > 0 ? 1.0 / kTailPieces : 1;
    return (static_cast<double>(rounds) + 0.5 * last) * task;
  }

  static Variant best_variant(const Problem& p, const Context& context) {
    const Prices prices = Rules::prices(p);
    const double alone = seconds_when_full(p, prices);
    Variant best{.threads = threads_worth(alone, pool_of(context).size())};
    if (best.threads == 1) return best;
    const int most_splits = std::max(1, keys_per_query(p, p.max_keys) / kKeysWorthASplit);
    double least = kInfinity;
    for (int tile = 0; tile < Rules::kTiles; ++tile) {
      const int64_t row_blocks = std::max<int64_t>(Rules::schedule(p, tile).most_row_blocks(p), 1);
      int64_t tried = 0;
      for (const int64_t tasks_per_thread : {0, 1, 4, 8}) {
        const int64_t splits =
            clamp<int64_t>(tasks_per_thread * best.threads / row_blocks, 1, most_splits);
        if (std::exchange(tried, splits) == splits) continue;
        const Schedule cut = schedule(p, {tile, static_cast<int>(splits), best.threads});
        if (cut.splits > 1 && row_blocks * cut.rows() * cut.splits > kMostSplitRows) continue;
        const double seconds = seconds_with(p, prices, cut, best.threads);
        if (seconds < least) best = {tile, cut.splits, best.threads};
        least = std::min(least, seconds);
      }
    }
    return best;
  }

  static std::vector<Variant> variants(const Problem& p, const Context& context) {
    const Variant chosen = best_variant(p, context);
    constexpr size_t kMostVariants = 5;
    std::vector<Variant> all;
    all.reserve(kMostVariants);
    all.push_back(chosen);
    const auto offer = [&](int tile, int splits) {
      Variant variant{tile, splits, chosen.threads};
      variant.splits = schedule(p, variant).splits;
      if (std::ranges::find(all, variant) == all.end()) all.push_back(variant);
    };
    offer(0, 1);
    offer(Rules::kTiles - 1, 1);
    if (p.query_tokens() * p.heads <= kMostSplitRows) {
      offer(1, 2);
      offer(0, 8);
    }
    return all;
  }

  static size_t workspace_bytes(const Problem& p, Variant variant, const Context& /*context*/) {
    return Workspace(p, schedule(p, variant), variant.threads, nullptr).bytes;
  }

  static void run(const Problem& p, Variant variant, std::byte* memory, const Context& context) {
    launch(Rules::kernel(p), p, schedule(p, variant), variant.threads,
           seconds_now(p, Rules::prices(p)), memory, context);
  }

  static Refusal unavailable(Device /*device*/) {
    if (Rules::kUnits == Units::none || current_isa().units >= Rules::kUnits) return {};
    return Rules::kUnits == Units::amx ? "it needs AMX" : "it needs bf16 dot products";
  }

  static Route named(std::string_view name, std::string_view summary) {
    return {.name = name,
            .summary = summary,
            .evidence = kEvidence,
            .serves = Rules::kServes,
            .wrappers = {kOutputPass},
            .unavailable = unavailable,
            .bid = bid,
            .variants = variants,
            .workspace_bytes = workspace_bytes,
            .launch = run};
  }
};

}  // namespace

std::span<const Route> routes() {
  static const std::array all{
      RouteOf<Prefill>::named("cpu.prefill", "register-blocked tiles with an online softmax"),
      RouteOf<Decode>::named("cpu.decode", "split keys, each read once for its whole head group"),
      RouteOf<Short>::named("cpu.short",
                            "up to 128 keys, many heads a task, without running state"),
#ifdef FOVEAL_X86_UNITS
      RouteOf<Bf16Dots>::named("cpu.avx512bf16", "prefill on AVX-512's bf16 dot products"),
      RouteOf<Amx>::named("cpu.amx",
                          "prefill on AMX tiles, with f16 and f32 as exact sums of bf16"),
#elif defined(FOVEAL_BF16_UNITS)
      RouteOf<Bf16Dots>::named("cpu.neonbf16", "prefill on Arm's bf16 dot products"),
#endif
      backward::route(kEvidence),
  };
  return all;
}

}  // namespace foveal::cpu
