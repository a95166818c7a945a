// The cost model that picks a kernel's split of the keys.
#include <algorithm>
#include <cmath>

#include "cuda/runtime/runtime.hpp"
#include "cuda/schedule/tile_stats.hpp"

namespace foveal::cuda {
namespace {

constexpr int kMaxSplits = 128;

// Fitted on an H100 to calls replayed from a graph. `foveal tune` lists the time of each split,
// which is what to fit them to again.
constexpr double kLaunchSeconds = 2e-6;
/// The kernel that writes the metadata, and the lookups that it adds to the first tile.
constexpr double kBalanceSeconds = 9e-6;
constexpr double kCombineSeconds = 1.5e-6;
constexpr double kSecondsPerSplit = 0.03e-6;
/// Bytes a second for partial results, which are written to L2 and read back.
constexpr double kPartialRate = 2e12;

/// A kernel's time on a problem, by how its keys are split.
class CostModel {
 public:
  CostModel(const Problem& p, const TileShape& shape, const TileStats& tile_stats)
      : shape_(shape),
        tile_stats_(tile_stats),
        runs_in_rounds_(tile_stats.is_even() && (shape.has_equal_tiles || !p.is_ragged())) {
    const Sequence s = typical_sequence(p);
    has_like_chunks_ = p.kv_lengths && p.query_tokens() == int64_t{p.batch} * s.queries &&
                       tile_stats.tiles > int64_t{p.batch} * p.kv_heads && shape.slabs > 1 &&
                       !p.batch_invariant;
    const KeyRange read = Tiling::window(p, s);
    const double rows = static_cast<double>(p.query_tokens()) * p.heads;
    const double bytes =
        static_cast<double>(read.size() * bytes_per_key(p)) * p.kv_heads * p.batch +
        rows * (p.d + p.dv) * stride_bytes(p.q.dtype);
    streaming_ = bytes / (gpu(p.device).memory_rate * shape.memory_share);
    const double split_rows = rows - rows * tile_stats.whole_sequences / std::max(p.batch, 1);
    per_split_ = kSecondsPerSplit + 2 * split_rows * p.dv * sizeof(float) / kPartialRate;
  }

  [[nodiscard]] Estimate with(int splits) const {
    return {in_all(working(splits), splits), splits};
  }

  /// The time of a static split, which cuts each of `batch` sequences alike whatever its length. In
  /// a round the workers may wait for the longest sequence's jobs. And each round costs a tile's
  /// set-up, since a short sequence has too few keys to hide that behind.
  [[nodiscard]] Estimate statically(int splits, int workers, int batch) const {
    const auto rounds = static_cast<double>(ceil_div<int64_t>(tile_stats_.jobs(splits), workers));
    const double longest = ceil_div(tile_stats_.most_blocks, splits) * shape_.block_seconds;
    const double busy = rounds * longest;
    const double waiting = std::max(longest - std::max(busy, streaming_) / batch, 0.0);
    return {in_all(busy + shape_.tile_seconds, splits) + std::sqrt(rounds) * waiting +
                (rounds - 1) * shape_.tile_seconds,
            splits};
  }

  [[nodiscard]] Estimate evenly(int workers) const {
    const double tiles = static_cast<double>(tile_stats_.tiles) / workers;
    const double blocks = std::max(tiles * tile_stats_.mean_blocks, 1.0);
    return {in_all(blocks * shape_.block_seconds + (tiles + 1) * shape_.tile_seconds, 1) +
                kCombineSeconds + per_split_,
            0};
  }

 private:
  [[nodiscard]] double in_all(double working, int splits) const {
    const double bound = soft_max(working, streaming_);
    return kLaunchSeconds + bound + (splits > 1 ? kCombineSeconds + splits * per_split_ : 0);
  }

  [[nodiscard]] double working(int splits) const {
    const double rounds = static_cast<double>(tile_stats_.jobs(splits)) / shape_.workers;
    const double longest = ceil_div(tile_stats_.most_blocks, splits) * shape_.block_seconds;
    if (!runs_in_rounds_) {
      const double mean = std::max(tile_stats_.mean_blocks / splits, 1.0) * shape_.block_seconds;
      const double short_job = mean - (longest - mean) / 2 + shape_.tile_seconds;
      const double least = has_like_chunks_ ? std::ceil(rounds) * short_job : 0;
      return std::max({rounds * (mean + shape_.tile_seconds), longest, least});
    }
    const double whole_rounds =
        std::ceil(static_cast<double>(tile_stats_.whole_tiles) / shape_.workers);
    return std::ceil(rounds) * (longest + shape_.tile_seconds) +
           whole_rounds * (tile_stats_.most_blocks * shape_.block_seconds - longest);
  }

  const TileShape& shape_;
  const TileStats& tile_stats_;
  bool runs_in_rounds_;
  /// Prompts of one length over a cache. Their shortest tiles are too long to fill a last round.
  bool has_like_chunks_;
  double streaming_;
  double per_split_;
};

Estimate best_split(const Problem& p, const TileShape& shape) {
  const TileStats tile_stats(p, shape);
  const CostModel model(p, shape, tile_stats);
  Estimate best = model.with(1);
  const auto consider = [&](int splits) {
    if (const Estimate other = model.with(splits); other.seconds < best.seconds) best = other;
  };
  if (p.batch_invariant && shape.has_equal_tiles) {
    // Keys can only be split at every chunk.
    const int chunks = tiling_of(p, shape).chunks({0, p.max_keys}).size();
    if (chunks <= kMaxSplits) consider(chunks);
    return best;
  }
  // The most splits that fit in so many rounds of the workers.
  const auto split_tiles = static_cast<double>(tile_stats.tiles - tile_stats.whole_tiles);
  const int limit = std::min(tile_stats.most_blocks, kMaxSplits);
  int tried = 1;
  for (const double rounds : {0.125, 0.25, 0.5, 1.0, 2.0, 3.0, 4.0}) {
    if (tried == limit) break;
    const int most = clamp(static_cast<int>(rounds * shape.workers / split_tiles), 1, limit);
    if (most > tried)
      consider(ceil_div(tile_stats.most_blocks, ceil_div(tile_stats.most_blocks, most)));
    tried = most;
  }
  if (!has_use_for_metadata(p, shape)) return best;

  if (can_split_evenly(p, shape) && p.batch > 1) {
    // Only a cache too short to be worth a join does better with a static split.
    const Estimate even = model.evenly(shape.workers / p.kv_heads * p.kv_heads);
    const Estimate whole = model.statically(1, static_split_workers(p, shape, 1), p.batch);
    return tile_stats.most_blocks <= 2 && whole.seconds < even.seconds ? whole : even;
  }
  best = {best.seconds + kBalanceSeconds, 0};
  // Of packed keys the host knows only the mean length, and the longest may be far above it.
  if (p.batch == 0 || p.kv_offsets || !can_split_statically(p, shape)) return best;
  for (int splits = clamp(shape.workers / p.kv_heads, 1, limit); splits > 0; splits /= 2) {
    const Estimate fixed =
        model.statically(splits, static_split_workers(p, shape, splits), p.batch);
    if (fixed.seconds < best.seconds) best = fixed;
  }
  return best;
}

}  // namespace

double soft_max(double one, double other) {
  const auto fourth = [](double x) { return x * x * (x * x); };
  return std::sqrt(std::sqrt(fourth(one) + fourth(other)));
}

Estimate estimate(const Problem& p, const TileShape& shape) {
  Estimate best = best_split(p, shape);
  // How much a block mask shows is known only on the device. Few are made to show most.
  constexpr double kShownShare = 0.25;
  if (shape.skips_blocks && p.block_mask) best.seconds *= kShownShare;
  if (shape.skips_blocks) best.seconds += block_lists_seconds(p);
  return best;
}

std::vector<int> split_choices(const Problem& p, const TileShape& shape) {
  std::vector<int> choices{estimate(p, shape).splits};
  const TileStats tile_stats(p, shape);
  if (choices.front() != 0 && has_use_for_metadata(p, shape)) choices.push_back(0);
  for (const int splits : {1, 2, 8}) {
    const bool is_possible = !p.batch_invariant || splits == 1;
    const bool is_useful = splits == 1 || tile_stats.jobs(splits) <= int64_t{16} * shape.workers;
    if (splits != choices.front() && is_possible && is_useful) choices.push_back(splits);
  }
  return choices;
}

}  // namespace foveal::cuda
