// Each route's rules: what it costs, and how it cuts a problem into tasks.
#include "cpu/routes.hpp"

#include <algorithm>
#include <array>

#include "cpu/launch.hpp"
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

/// With this many tasks for each thread, the last one to finish keeps the others waiting little.
constexpr int kTasksPerThread = 6;
/// A split of fewer keys does not pay for its merge.
constexpr int kKeysWorthASplit = 256;
/// The partial rows that a choice of splits may keep in the workspace.
constexpr int64_t kMostSplitRows = 1 << 15;

/// A route's seconds on one core: for each channel of a key, once to fetch it and once for each
/// row that reads it, and then for each row as a whole.
struct Prices {
  double fetch;
  double product;
  double row;
};

int keys_per_query(const Problem& p, int keys) {
  if (p.indices) return p.index_count;
  return static_cast<int>(
      std::min<int64_t>(keys, p.before / 2 + p.after / 2 < keys ? p.before + p.after + 1 : keys));
}

double seconds_for(const Problem& p, Prices prices, double queries, int keys) {
  if (queries == 0) return 0;
  const double rows = queries * p.heads;
  const double fetches = (p.indices ? queries : 1) * p.kv_heads;
  const double channels = static_cast<double>(keys_per_query(p, keys)) * (p.d + p.dv);
  return channels * (fetches * prices.fetch + rows * prices.product) + rows * prices.row;
}

/// From the shapes alone, so that neither the route nor its workspace changes as a cache fills.
double seconds_when_full(const Problem& p, Prices prices) {
  const int batch = std::max(p.batch, 1);
  const int keys = p.kv_offsets ? std::min(p.max_keys, p.k.token_count / batch) : p.max_keys;
  return batch * seconds_for(p, prices, static_cast<double>(p.query_tokens()) / batch, keys);
}

double seconds_now(const Problem& p, Prices prices) {
  if (!p.is_ragged()) return seconds_when_full(p, prices);
  double seconds = 0;
  for (int index = 0; index < p.batch; ++index) {
    const Sequence s = sequence_of(p, index);
    seconds += seconds_for(p, prices, s.queries, s.keys);
  }
  return seconds;
}

/// The size of equal blocks, none above `most`, that cover `total`.
int even_block(int total, int most) {
  return total <= 1 ? 1 : ceil_div(total, ceil_div(total, std::max(most, 1)));
}

/// Up to `rows` rows of one key head, as whole head groups where they fit.
Schedule rows_of_one_head(const Problem& p, int rows) {
  Schedule schedule;
  schedule.members = even_block(p.group(), rows);
  // Listed keys differ from query to query.
  schedule.queries = p.indices ? 1 : even_block(p.max_queries, rows / schedule.members);
  return schedule;
}

/// Batch invariance leaves one way to split: a segment each.
int invariant_splits(const Problem& p) {
  const int keys = p.indices ? p.index_count : p.max_keys;
  return std::max(1, ceil_div(keys, kSegmentKeys));
}

/// Converts and transposes each tile of keys once, for many rows.
struct Prefill {
  static constexpr AttentionKernel Kernels::*kKernel = &Kernels::prefill;
  static constexpr Prices kPrices{0.30e-9, 0.025e-9, 40e-9};
  /// A tile number halves the rows of a task that many times.
  static constexpr int kTiles = 4;

  static Refusal declines(const Problem& /*p*/) { return {}; }

  static Schedule schedule(const Problem& p, int tile) {
    // A task's queries and outputs share the level 2 cache with a tile of keys and values.
    const int channels = p.d + p.dv;
    const int rows = channels <= 128 ? 384 : 192;
    Schedule schedule = rows_of_one_head(p, rows >> tile);
    schedule.tile_keys = channels <= 256 ? kMaxTileKeys : kMaxTileKeys / 2;
    return schedule;
  }
};

/// Reads the cache where it lies, for few rows.
struct Decode {
  static constexpr AttentionKernel Kernels::*kKernel = &Kernels::decode;
  static constexpr Prices kPrices{0.10e-9, 0.040e-9, 40e-9};
  /// A tile number divides the key heads of a task by 4 that many times.
  static constexpr int kTiles = 3;
  static constexpr int kRows = 128;

  static Refusal declines(const Problem& p) {
    if (p.batch_invariant) return "batch_invariant needs the order of additions of cpu.prefill";
    return {};
  }

  static Schedule schedule(const Problem& p, int tile) {
    Schedule schedule = rows_of_one_head(p, kRows);
    // A token's heads are usually adjacent, so taking them together reads memory in order.
    const int heads = std::min(p.kv_heads, kRows / schedule.rows());
    schedule.kv_heads = even_block(p.kv_heads, heads >> (2 * tile));
    schedule.tile_keys = 32;
    return schedule;
  }
};

template <class Rules>
struct RouteOf {
  static Schedule schedule(const Problem& p, Variant variant) {
    Schedule schedule = Rules::schedule(p, variant.tile);
    schedule.splits = std::max(variant.splits, 1);
    if (p.batch_invariant && schedule.splits > 1) schedule.splits = invariant_splits(p);
    return schedule;
  }

  static double cost(const Problem& p, const Context& /*context*/) {
    return seconds_when_full(p, Rules::kPrices);
  }

  /// The largest tasks of which there are enough, with split keys if there are few rows.
  static Variant choose(const Problem& p, const Context& context) {
    Variant variant{.threads = threads_worth(cost(p, context), pool_of(context).size())};
    if (variant.threads == 1) return variant;
    const int wanted = kTasksPerThread * variant.threads;
    const int most_splits = std::max(1, keys_per_query(p, p.max_keys) / kKeysWorthASplit);
    for (;; ++variant.tile) {
      const Schedule whole = Rules::schedule(p, variant.tile);
      const int64_t units = std::max<int64_t>(whole.most_units(p), 1);
      variant.splits = static_cast<int>(clamp<int64_t>(wanted / units, 1, most_splits));
      variant.splits = schedule(p, variant).splits;
      if (units * whole.rows() * variant.splits > kMostSplitRows) variant.splits = 1;
      if (2 * units * variant.splits >= wanted || variant.tile == Rules::kTiles - 1) return variant;
    }
  }

  static std::vector<Variant> variants(const Problem& p, const Context& context) {
    const Variant chosen = choose(p, context);
    std::vector<Variant> all{chosen};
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
    launch(current_isa().kernels->*Rules::kKernel, p, schedule(p, variant), variant.threads,
           seconds_now(p, Rules::kPrices), memory, context);
  }

  static constexpr Route named(std::string_view name, std::string_view summary) {
    return {.name = name,
            .summary = summary,
            .evidence = kEvidence,
            .unavailable = [](Device) { return Refusal(); },
            .declines = Rules::declines,
            .cost = cost,
            .choose = choose,
            .variants = variants,
            .workspace_bytes = workspace_bytes,
            .launch = run};
  }
};

constexpr std::array kRoutes{
    RouteOf<Prefill>::named("cpu.prefill", "register-blocked tiles with an online softmax"),
    RouteOf<Decode>::named("cpu.decode", "split keys, each read once for its whole head group"),
};

}  // namespace

std::span<const Route> routes() { return kRoutes; }

}  // namespace foveal::cpu
