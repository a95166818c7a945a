#include "cuda/backward/dealing.hpp"

#include <algorithm>
#include <cmath>

namespace foveal::cuda::backward {
namespace {

/// How many steps a stream's tiles should be apart, and the fewest streams in a section. Both were
/// fitted on an H100: nearer tiles wait for their turns, and farther ones find the sums gone from
/// L2.
constexpr double kLagSteps = 2.4;
constexpr int kLeastSection = 4;
/// The tensor cores round each addition toward zero, so a longer sum would lose accuracy.
constexpr int64_t kMostRowsInASum = 1 << 16;
constexpr int kMostParts = 32;

// In steps: what a tile costs beside them, and what it costs to add to the sums of another part.
constexpr double kTileSteps = 2;
constexpr double kPartSteps = 2;

int chunks_of(const Problem& p, const Kernel& kernel) {
  return ceil_div(std::max(p.d, p.dv), kernel.channels);
}

/// The work of a kernel over keys. A packed batch's lengths are on the device, so their mean stands
/// in for them.
struct Extent {
  int64_t tiles;
  /// Of queries, in the longest tile.
  int64_t blocks;
  /// Whether the mean tile has half of those.
  bool is_triangular;

  Extent(const Problem& p, const Kernel& kernel) {
    const int batch = std::max(p.batch, 1);
    const int64_t queries = ceil_div<int64_t>(p.query_tokens(), batch);
    const int64_t keys = p.kv_offsets ? ceil_div(p.k.token_count, batch) : p.max_keys;
    const int64_t window = std::min(p.before, keys) + std::min(p.after, queries) + kernel.keys;
    tiles = ceil_div<int64_t>(keys, kernel.keys) * batch * p.kv_heads;
    blocks = std::max<int64_t>(ceil_div<int64_t>(std::min(queries, window), kernel.queries), 1);
    is_triangular = p.after == 0 && p.before >= keys && 2 * queries > keys;
  }
};

/// While a section's streams each start one tile, a worker takes `kLagSteps`.
int section_for(const Problem& p, const Kernel& kernel, int parts) {
  const Extent extent(p, kernel);
  const double steps =
      static_cast<double>(extent.blocks) * p.group() / (extent.is_triangular ? 2 : 1);
  const double streams =
      kLagSteps * workers_for(p, kernel) / chunks_of(p, kernel) / (steps + parts);
  return std::max(static_cast<int>(streams), kLeastSection);
}

}  // namespace

int workers_for(const Problem& p, const Kernel& kernel) {
  return gpu(p.device).multiprocessors * kernel.blocks_per_multiprocessor;
}

int best_parts(const Problem& p, const Kernel& kernel) {
  // The parts decide the order of the sums, so the batch must have no say in them.
  if (p.batch_invariant) return 1;
  const Extent extent(p, kernel);
  const int64_t blocks = extent.blocks;
  const double workers = 1.0 * workers_for(p, kernel) / chunks_of(p, kernel);

  const auto steps_with = [&](int parts) {
    const auto longest = static_cast<double>(ceil_div<int64_t>(blocks, parts) * p.group());
    const double extra = kTileSteps + (parts > 1 ? kPartSteps : 0);
    const double waves = static_cast<double>(extent.tiles * parts) / workers;
    const double busiest = extent.is_triangular
                               ? std::max(longest + extra, waves * (longest / 2 + extra))
                               : std::ceil(waves) * (longest + extra);
    return busiest + kPartSteps * (parts - 1);
  };
  int best = static_cast<int>(clamp<int64_t>(
      ceil_div(blocks * kernel.queries * p.group(), kMostRowsInASum), 1, kMostParts));
  for (int parts = best + 1; parts <= std::min<int64_t>(blocks, kMostParts); ++parts) {
    // A near tie is not worth the workspace.
    if (steps_with(parts) < 0.95 * steps_with(best)) best = parts;
  }
  return best;
}

Deal deal_for(const Problem& p, const Kernel& kernel, bool owns_keys, int parts) {
  const Blocks blocks = owns_keys ? Blocks(p, p.kv_offsets, p.k, kernel.keys)
                                  : Blocks(p, p.q_offsets, p.q, kernel.queries);
  const int heads = owns_keys ? p.kv_heads : p.heads;
  return {.blocks = blocks,
          .heads = heads,
          .streams = blocks.offsets ? heads : p.batch * heads,
          .tiles_per_stream = blocks.offsets ? blocks.count : blocks.per_sequence,
          .section = section_for(p, kernel, parts),
          .chunks = chunks_of(p, kernel),
          .parts = parts};
}

}  // namespace foveal::cuda::backward
