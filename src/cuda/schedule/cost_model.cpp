// The cost model that picks a kernel's split of the keys.
#include <algorithm>
#include <cmath>

#include "cuda/runtime/runtime.hpp"
#include "cuda/schedule/tile_stats.hpp"

namespace foveal::cuda {
namespace {

constexpr int kMaxSplits = 128;
constexpr double kLaunchSeconds = 2e-6;
constexpr double kPlannerSeconds = 9e-6;
constexpr double kCombineSeconds = 1.5e-6;
constexpr double kSecondsPerSplit = 0.03e-6;
/// Partial results are written to L2 and read back.
constexpr double kPartialRate = 2e12;

/// A kernel's time on a problem, by how its keys are split.
class CostModel {
 public:
  CostModel(const Problem& p, const TileShape& shape, const TileStats& tile_stats)
      : shape_(shape),
        tile_stats_(tile_stats),
        runs_in_rounds_(tile_stats.is_even() && (shape.has_equal_tiles || !p.is_ragged())) {
    const Sequence s = typical_sequence(p);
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

  /// Splitting each of `batch` sequences alike, whatever its length. The others may wait for a long
  /// one's jobs, and short ones have no keys to hide each round's own time behind.
  [[nodiscard]] Estimate statically(int splits, int workers, int batch) const {
    const auto rounds = static_cast<double>(ceil_div<int64_t>(tile_stats_.jobs(splits), workers));
    const double longest = ceil_div(tile_stats_.most_blocks, splits) * shape_.block_seconds;
    const double busy = rounds * longest;
    const double waiting = std::max(longest - std::max(busy, streaming_) / batch, 0.0);
    return {in_all(busy + shape_.tile_seconds, splits) + std::sqrt(rounds) * waiting +
                (rounds - 1) * shape_.tile_seconds,
            splits};
  }

 private:
  [[nodiscard]] double in_all(double working, int splits) const {
    // The sum of fourth powers is the larger of the two, and still prefers slack in the smaller.
    const auto fourth = [](double x) { return x * x * (x * x); };
    const double bound = std::sqrt(std::sqrt(fourth(working) + fourth(streaming_)));
    return kLaunchSeconds + bound + (splits > 1 ? kCombineSeconds + splits * per_split_ : 0);
  }

  [[nodiscard]] double working(int splits) const {
    const double rounds = static_cast<double>(tile_stats_.jobs(splits)) / shape_.workers;
    const double longest = ceil_div(tile_stats_.most_blocks, splits) * shape_.block_seconds;
    if (!runs_in_rounds_) {
      const double mean = std::max(tile_stats_.mean_blocks / splits, 1.0) * shape_.block_seconds;
      return std::max(rounds * (mean + shape_.tile_seconds), longest);
    }
    const double whole_rounds =
        std::ceil(static_cast<double>(tile_stats_.whole_tiles) / shape_.workers);
    return std::ceil(rounds) * (longest + shape_.tile_seconds) +
           whole_rounds * (tile_stats_.most_blocks * shape_.block_seconds - longest);
  }

  const TileShape& shape_;
  const TileStats& tile_stats_;
  bool runs_in_rounds_;
  double streaming_;
  double per_split_;
};

}  // namespace

Estimate estimate(const Problem& p, const TileShape& shape) {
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

  best = {best.seconds + kPlannerSeconds, 0};
  // Of packed keys the tile_stats has the mean length, and the longest may be far above it.
  if (p.batch == 0 || p.kv_offsets || !can_split_statically(p, shape)) return best;
  for (int splits = clamp(shape.workers / p.kv_heads, 1, limit); splits > 0; splits /= 2) {
    const Estimate fixed =
        model.statically(splits, static_split_workers(p, shape, splits), p.batch);
    if (fixed.seconds < best.seconds) best = fixed;
  }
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
