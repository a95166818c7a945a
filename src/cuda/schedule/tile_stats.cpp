#include "cuda/schedule/tile_stats.hpp"

#include <algorithm>

#include "cuda/runtime/runtime.hpp"

namespace foveal::cuda {
namespace {

/// Under `batch_invariant` longer chunks cost a prompt less, but leave a long decode too few
/// splits.
constexpr int kInvariantChunkKeys = 2048;
/// GQA packing may cost one further slab in so many. Packed queries may all be single tokens,
/// whatever their capacity, and then packing is worth more.
constexpr int kSlabsPerWasted = 50;
constexpr int kPackedSlabsPerWasted = 8;

/// A slab takes no more queries than a sequence has, since TMA is slow to fill rows that are out of
/// bounds with zeros.
int queries_per_slab(const Problem& p, const TileShape& shape, int heads) {
  return std::min({shape.slab_rows / heads, shape.most_queries, planned_queries(p)});
}

/// GQA packing. The heads of a group that share a slab: as many as possible without leaving rows
/// idle.
int heads_per_slab(const Problem& p, const TileShape& shape) {
  const auto slabs_with = [&](int heads) {
    return int64_t{ceil_div(p.group(), heads)} *
           ceil_div(planned_queries(p), queries_per_slab(p, shape, heads));
  };
  int best = 1;
  for (int heads = 2; heads <= std::min(p.group(), shape.slab_rows); ++heads) {
    const int tolerance = p.q_offsets ? kPackedSlabsPerWasted : kSlabsPerWasted;
    if (p.group() % heads == 0 && slabs_with(heads) <= slabs_with(1) + slabs_with(1) / tolerance &&
        slabs_with(heads) <= slabs_with(best) + slabs_with(best) / tolerance) {
      best = heads;
    }
  }
  // A group without a good divisor, such as 71 heads, does better with a last slab that is not
  // full.
  if (!shape.clips_heads || p.kv_heads > 1 || slabs_with(best) == 1) return best;
  int clipped = best;
  for (int heads = best + 1; heads <= std::min(p.group(), shape.slab_rows); ++heads) {
    if (slabs_with(heads) < slabs_with(clipped)) clipped = heads;
  }
  return 4 * slabs_with(clipped) <= 3 * slabs_with(best) ? clipped : best;
}

}  // namespace

int64_t bytes_per_key(const Problem& p) {
  return row_bytes(p.k.dtype, p.d) + (shares_values(p) ? 0 : row_bytes(p.v.dtype, p.dv));
}

Sequence typical_sequence(const Problem& p) {
  const int batch = std::max(p.batch, 1);
  const int queries = p.q_offsets ? ceil_div(p.q.token_count, batch) : planned_queries(p);
  const int keys = p.kv_offsets ? ceil_div(p.k.token_count, batch) : p.max_keys;
  Sequence s{.queries = std::max(std::min(queries, planned_queries(p)), 1), .keys = keys};
  s.q_start = p.has_q_start ? p.q_start : s.keys - s.queries;
  return s;
}

Tiling tiling_of(const Problem& p, const TileShape& shape) {
  const int heads = heads_per_slab(p, shape);
  const int64_t head_bytes = std::max<int64_t>(typical_sequence(p).keys * bytes_per_key(p), 1);
  // A line may be held by both halves of L2, and queries and outputs pass through it too.
  const int64_t resident_bytes = gpu(p.device).l2_bytes / 3;
  return {.slab_rows = Divisor(shape.slab_rows),
          .slabs = shape.slabs,
          .slab_heads = Divisor(heads),
          .slab_queries = queries_per_slab(p, shape, heads),
          .slabs_per_group = Divisor(ceil_div(p.group(), heads)),
          .block_keys = Divisor(shape.block_keys),
          .key_alignment = Divisor(p.batch_invariant || shape.skips_blocks ? shape.block_keys
                                                                           : shape.key_alignment),
          .chunk_keys = Divisor(round_up(p.batch_invariant ? kInvariantChunkKeys : kLongestSumKeys,
                                         shape.block_keys)),
          .section_heads =
              Divisor(static_cast<int>(clamp<int64_t>(resident_bytes / head_bytes, 1, 1024))),
          .kv_heads = Divisor(p.kv_heads),
          .heads = p.heads};
}

bool has_use_for_metadata(const Problem& p, const TileShape& shape) {
  return !shape.has_equal_tiles && (p.is_ragged() || p.batch_invariant);
}

bool can_split_statically(const Problem& p, const TileShape& shape) {
  return has_use_for_metadata(p, shape) && !p.batch_invariant &&
         tiling_of(p, shape).row_tiles(planned_queries(p)) == 1;
}

bool can_split_evenly(const Problem& p, const TileShape& shape) {
  // Every worker reads all the lengths, and adds them up in 31 bits.
  constexpr int kMostSequences = 1024;
  return shape.can_split_evenly && !p.key_ranges && 4 * p.kv_heads <= shape.workers &&
         p.batch > 0 && p.batch <= kMostSequences && int64_t{p.batch} * p.max_keys <= kMaxCount &&
         can_split_statically(p, shape);
}

bool may_have_prefixes(const Problem& p) {
  const bool sees_whole_prefix = p.before == kUnbounded && !p.key_ranges;
  return p.page_table && sees_whole_prefix && !p.batch_invariant && planned_queries(p) == 1 &&
         p.batch > 1 && p.batch <= kMostSharingSequences;
}

bool can_share_prefixes(const Problem& p, const TileShape& shape) {
  // A worker checks a warp's worth of sequences at most.
  return shape.can_share_prefixes && may_have_prefixes(p) && 2 * p.group() <= shape.slab_rows &&
         p.batch <= 32 * shape.workers;
}

int static_split_workers(const Problem& p, const TileShape& shape, int splits) {
  const int64_t jobs = int64_t{p.kv_heads} * splits;
  return jobs > shape.workers ? shape.workers : static_cast<int>(shape.workers / jobs * jobs);
}

TileStats::TileStats(const Problem& p, const TileShape& shape) {
  constexpr int kSamples = 8;
  const Tiling tiling = tiling_of(p, shape);
  const Sequence s = typical_sequence(p);
  const int row_tiles = tiling.row_tiles(s.queries);
  tiles = std::max<int64_t>(int64_t{row_tiles} * p.kv_heads * p.batch, 1);
  const auto blocks_of = [&](int row_tile) { return tiling.blocks(tiling.window(p, s, row_tile)); };
  most_blocks = std::max(blocks_of(0), blocks_of(row_tiles - 1));
  const int samples = std::min(row_tiles, kSamples);
  for (int n = 0; n < samples; ++n) {
    const int blocks = blocks_of(static_cast<int>((n + 0.5) * row_tiles / samples));
    most_blocks = std::max(most_blocks, blocks);
    mean_blocks += static_cast<double>(blocks) / samples;
  }

  const int64_t each = int64_t{row_tiles} * p.kv_heads;
  if (has_use_for_metadata(p, shape) || !is_even() || 2 * each > shape.workers) return;
  whole_sequences = static_cast<int>((tiles - 1) / shape.workers * shape.workers / each);
  whole_tiles = whole_sequences * each;
}

}  // namespace foveal::cuda
