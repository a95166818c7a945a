#include "cuda/sm90/stream/plan.hpp"

#include <bit>
#include <cmath>
#include <numeric>

#include "core/fail.hpp"
#include "cuda/schedule/tile_stats.hpp"
#include "cuda/sm90/fp8_rules.hpp"
#include "cuda/tma/arguments.hpp"

namespace foveal::cuda::sm90::stream {
namespace {

/// Two blocks of this many warps share a multiprocessor. One streams while the other is between
/// jobs.
constexpr int kBlockWarps = 4;
/// Up to this many blocks of keys, a sequence is not worth the even split's search and join.
constexpr int kShortBlocks = 32;
/// While its warps get no more blocks than this, a call takes half of each multiprocessor, and so
/// can start beside the previous kernel.
constexpr int kFewBlocks = 6;

/// Added to `Variant::tile` where a cluster joins the splits.
constexpr int kInCluster = 1000;

bool is_latent(const Problem& p) { return p.d == kDsMlaChannels && shares_values(p); }

Format format_of(const Problem& p) {
  if (p.k.dtype == DType::fp8_ds_mla) return Format::ds_mla;
  if (p.k.dtype != DType::fp8) return Format::narrow;
  return has_head_scale(p, p.k) && has_head_scale(p, p.v) ? Format::fp8 : Format::scaled_fp8;
}

int rows_per_query(const Problem& p) { return p.indices ? round_up(p.group(), kRows) : p.group(); }

int row_tiles(const Problem& p) { return ceil_div(planned_queries(p) * rows_per_query(p), kRows); }

int channel_parts(const Problem& p) {
  const int channels = is_latent(p) ? kLatentChannels : std::max(p.d, p.dv);
  return static_cast<int>(std::bit_ceil<unsigned>(ceil_div(channels, kPartChannels)));
}

Teams teams_of(const Problem& p, int tile) {
  return {channel_parts(p), tile / 10 % 10, tile / 100 % 10, tile % 10};
}

int tile_of(const Teams& teams) {
  return teams.per_block * 100 + teams.key_parts * 10 + teams.stages;
}

int cluster_of(Variant variant) { return variant.tile >= kInCluster ? variant.splits : 1; }

/// The workers that read the same keys.
int64_t workers_per_share(const Problem& p) { return int64_t{p.kv_heads} * row_tiles(p); }

int resident_warps(const Problem& p) { return kMostWarps * gpu(p.device).multiprocessors; }

int even_shares(const Problem& p, const Teams& teams) {
  return static_cast<int>(resident_warps(p) / teams.warps_each() / workers_per_share(p));
}

bool can_split_evenly(const Problem& p, const Teams& teams) {
  // Every warp reads all the lengths, and adds them up in 31 bits.
  constexpr int kMostSequences = 1024;
  return !p.indices && p.batch > 0 && p.batch <= kMostSequences && even_shares(p, teams) >= 4 &&
         int64_t{p.batch} * p.max_keys <= kMaxCount;
}

/// What the host can guess of a sequence's blocks of keys.
int typical_blocks(const Problem& p) {
  const int keys = p.indices ? p.index_count : Tiling::window(p, typical_sequence(p)).size();
  return std::max(ceil_div(keys, kShapes[shape_of(p)].block_keys()), 1);
}

int64_t tile_count(const Problem& p) { return std::max(p.batch, 1) * workers_per_share(p); }

/// As many key parts as `warps` warps have room for, up to `most`, in blocks of at least four
/// warps.
Teams teams_within(const Problem& p, int warps, int most) {
  Teams teams{.channel_parts = channel_parts(p), .stages = is_latent(p) ? 3 : 2};
  while (2 * teams.warps_each() <= most && 2 * tile_count(p) * teams.warps_each() <= warps &&
         teams.key_parts * teams.stages < typical_blocks(p)) {
    teams.key_parts *= 2;
  }
  teams.per_block = std::max(kBlockWarps / teams.warps_each(), 1);
  return teams;
}

/// Static splits, which a cluster joins if it has their count. That is as fast as a second kernel,
/// as long as the clusters fit the device together.
Variant split_statically(const Problem& p, const Teams& teams, int splits) {
  constexpr int kLargestCluster = 8;
  const Variant in_cluster{tile_of(teams) + kInCluster, splits};
  const int multiprocessors = gpu(p.device).multiprocessors;
  const int room = splits == 2 ? multiprocessors : multiprocessors * 11 / 12;
  const bool fits = splits > 1 && splits <= kLargestCluster &&
                    std::has_single_bit<unsigned>(splits) && teams.per_block == 1 &&
                    tile_count(p) * splits <= room && shared_bytes(p, in_cluster) <= kSharedLimit;
  return fits ? in_cluster : Variant{tile_of(teams), splits};
}

/// An even split costs about 3 us more than a static one, and more with each sequence. It earns
/// that back only if the longest sequence would hold the others up.
Variant for_long_batch(const Problem& p) {
  constexpr int kLeastBlocks = 3;
  constexpr int64_t kMostSplits = 64;
  const int most_blocks = p.batch > 8 ? 16 : 12;
  const int blocks = typical_blocks(p);
  const int warps = resident_warps(p) * kPartChannels / kShapes[shape_of(p)].channels;
  const Teams teams = teams_within(p, resident_warps(p), kMostWarps);
  const int64_t fitting = std::min(warps / (tile_count(p) * teams.warps_each()), kMostSplits);
  const auto splits = static_cast<int>(
      clamp<int64_t>(fitting, 1, ceil_div(blocks, teams.key_parts * kLeastBlocks)));
  if (fitting == 0 || blocks > most_blocks * teams.key_parts * splits) {
    // Memory gives 256 adjacent bytes faster than 128, so short rows are read two heads at a time.
    const bool pairs_heads = row_bytes(p.k.dtype, p.d) <= 128 && p.kv_heads % 2 == 0;
    const Teams even = teams_within(p, 2 * resident_warps(p), kBlockWarps / (pairs_heads ? 2 : 1));
    if (can_split_evenly(p, even)) return {tile_of(even), 0};
  }
  return split_statically(p, teams, splits);
}

Variant best_variant(const Problem& p) {
  const int blocks = typical_blocks(p);
  if (p.batch > 1 && blocks > kShortBlocks) return for_long_batch(p);
  const int half = resident_warps(p) / 2;
  const bool is_short = tile_count(p) * channel_parts(p) * blocks <= int64_t{kFewBlocks} * half;
  const int warps = is_short ? half : resident_warps(p);
  // Small blocks on every multiprocessor stream fastest, unless their warps also widen or exchange.
  const bool spreads = is_short && format_of(p) == Format::narrow && channel_parts(p) == 1;
  const Teams teams = teams_within(p, warps, spreads ? kBlockWarps : kMostWarps);
  const int64_t fitting = warps / (tile_count(p) * teams.warps_each());
  const int useful = ceil_div(blocks, teams.key_parts * teams.stages);
  return split_statically(p, teams, static_cast<int>(clamp<int64_t>(fitting, 1, useful)));
}

/// A warp's time for a block while all are at work, fitted on an H100.
double block_seconds(const Problem& p) {
  const Shape& shape = kShapes[shape_of(p)];
  if (shape.is_fp8()) return shape.has_scales() ? 3e-6 : 2e-6;
  if (shape.is_latent) return 1.5e-6;
  // Several row tiles read the same keys, at the rate of L2.
  return (row_tiles(p) > 1 ? 1.6e-6 : 0.55e-6) * shape.channels / kPartChannels;
}

/// Comparable with the scheduler's estimates, which also count a cache's whole capacity.
double seconds_of(const Problem& p, Variant variant) {
  constexpr double kSecondsPerRowTile = 1e-6;
  /// A warp that goes on to another job stores its rows and waits for the next ones.
  constexpr double kSecondsPerJob = 4e-6;
  const Shape& shape = kShapes[shape_of(p)];
  const Teams teams = teams_of(p, variant.tile);
  const double blocks = typical_blocks(p);
  const double tiles = static_cast<double>(tile_count(p));
  const double busy_warps =
      variant.splits == 0
          ? resident_warps(p)
          : std::min<double>(tiles * variant.splits * teams.warps_each(), resident_warps(p));
  const double crowding = (1 + busy_warps / resident_warps(p)) / 2;
  const double later_jobs = std::floor(tiles * teams.channel_parts / (resident_warps(p) + 1));
  const double working =
      tiles * blocks * teams.channel_parts / busy_warps * block_seconds(p) * crowding +
      later_jobs * kSecondsPerJob;
  double streaming = blocks * shape.block_keys() * static_cast<double>(bytes_per_key(p)) *
                     p.kv_heads * p.batch / gpu(p.device).memory_rate;
  // Over dense 16-bit arrays, the kernels that load with TMA start sooner and stream faster.
  const bool suits_tma = !shape.is_fp8() && !p.is_ragged();
  if (suits_tma) streaming *= 1.04;
  // If a step finds a prefix, the kernels with 64 rows read it for four times as many.
  const bool may_share_widely = !shape.is_fp8() && (p.d <= 256 || shape.is_latent) &&
                                may_have_prefixes(p) && int64_t{p.batch} * p.group() > 2 * kRows;
  if (may_share_widely) streaming *= 1.1;
  return (suits_tma ? 4.5e-6 : 1.5e-6) + soft_max(working, streaming) +
         (variant.splits == 1 ? 0 : 2e-6) + (row_tiles(p) - 1) * kSecondsPerRowTile;
}

}  // namespace

Refusal beyond_limits(const Problem& source) {
  const Problem p = spelled_out(source);
  const Format format = format_of(p);
  if (Refusal reason = format == Format::narrow ? misfit(p) : misfit_codes(p)) return reason;
  if (format == Format::ds_mla && !is_latent(p))
    return "it reads fp8_ds_mla only with v a view of k";
  if (p.dv > kLatentChannels || (p.d > kLatentChannels && !is_latent(p))) {
    return fmt::format("it needs head sizes up to {}, or {} with v a view of k", kLatentChannels,
                       kDsMlaChannels);
  }
  if (format != Format::narrow && (p.d % 16 != 0 || p.dv % 16 != 0))
    return "it needs head sizes in multiples of 16 in fp8";
  if (kShapes[shape_of(source)].has_scales() &&
      !(has_row_scales(p.k, p.d) && has_row_scales(p.v, p.dv)))
    return "it needs k and v to have one scale for a row, or for each 128 channels";
  if (p.indices && (!is_latent(p) || p.tree_mask))
    return "it takes indices only over MLA's cache, and without a tree";
  if (!is_in_reach_of_gathers(p)) return "it needs a cache within 64 GiB";
  if (p.query_tokens() * p.kv_heads * rows_per_query(p) > kMaxCount ||
      p.batch * workers_per_share(p) > kMaxCount / kRows) {
    return "it has too many query rows";
  }
  return std::nullopt;
}

bool can_share_prefixes(const Problem& p) {
  return !is_latent(p) && !p.tree_mask && may_have_prefixes(p) && 2 * p.group() <= kRows;
}

int shape_of(const Problem& p) {
  const auto* found = std::ranges::find_if(kShapes, [&](const Shape& shape) {
    return shape.format == format_of(p) && shape.is_latent == is_latent(p) &&
           (shape.channels == kPartChannels || std::max(p.d, p.dv) <= shape.channels);
  });
  return static_cast<int>(found - kShapes.begin());
}

std::vector<Variant> variants(const Problem& p) {
  std::vector<Variant> all{best_variant(p)};
  const auto add = [&](const Teams& teams, int splits, int flags = 0) {
    const Variant variant{tile_of(teams) + flags, splits};
    const bool fits = shared_bytes(p, variant) <= kSharedLimit;
    if (fits && std::ranges::find(all, variant) == all.end()) all.push_back(variant);
  };
  const int room = kMostWarps / channel_parts(p);
  for (const int key_parts : {1, room}) {
    const Teams teams{channel_parts(p), key_parts, std::max(room / 2 / key_parts, 1),
                      key_parts == 1 ? 3 : 2};
    if (key_parts == 1 && tile_count(p) <= resident_warps(p)) add(teams, 3);
    if (key_parts > 1) add(teams, 1);
    if (key_parts > 1 && tile_count(p) <= resident_warps(p)) add(teams, 4, kInCluster);
    if (can_split_evenly(p, teams)) add(teams, 0);
  }
  return all;
}

Bid best_bid(const Problem& p) {
  const Variant variant = best_variant(p);
  return {.seconds = seconds_of(p, variant), .variant = variant};
}

Arguments lay_out(const Problem& p, Variant variant, Arena& arena) {
  const Shape& shape = kShapes[shape_of(p)];
  const Teams teams = teams_of(p, variant.tile);
  Schedule schedule;
  schedule.tiling.block_keys = Divisor(shape.block_keys());
  schedule.tiling.chunk_keys = Divisor(kLongestSumKeys);
  schedule.tiling.kv_heads = Divisor(p.kv_heads);
  schedule.splits = variant.splits;
  schedule.loads_hidden_keys = loads_hidden_keys(p);
  const int cluster = cluster_of(variant);
  int64_t shares = int64_t{p.batch} * variant.splits / cluster;
  Partials& partials = schedule.partials;
  if (variant.splits > cluster) partials.capacity = shares * planned_queries(p) * p.heads;
  if (variant.splits == 0) {
    shares = even_shares(p, teams);
    schedule.even_shares = {.is_used = true,
                            .groups = Divisor(static_cast<int>(shares)),
                            .unit_keys = Divisor(shape.block_keys()),
                            .tile_units = teams.key_parts * (shape.is_latent ? 6 : 4),
                            .least_units = teams.key_parts * teams.stages};
    lay_out_even_split(p, schedule, can_share_prefixes(p) ? kRows / p.group() : 0, arena);
  }
  schedule.workers = static_cast<int>(shares * workers_per_share(p));
  partials.stride = p.dv;
  partials.stats = arena.take<float>(partials.capacity * 2);
  partials.outputs = arena.take<float>(partials.capacity * partials.stride);

  const Problem problem = spelled_out(p);
  return {.problem = problem,
          .schedule = schedule,
          .teams = teams,
          .rows_per_query = Divisor(rows_per_query(p)),
          .group = p.group(),
          .row_tiles = Divisor(row_tiles(p)),
          .splits = Divisor(std::max(variant.splits, 1)),
          .page_size = Divisor(std::max(p.k.token_count, 1)),
          .general_scores = !has_plain_scores(p),
          .prefetches = !p.indices,
          .reads_once = row_tiles(p) == 1,
          .cluster_bits = std::countr_zero<unsigned>(cluster)};
}

int shared_bytes(const Problem& p, Variant variant) {
  const Shape& shape = kShapes[shape_of(p)];
  const Teams teams = teams_of(p, variant.tile);
  const int rows = std::min(planned_queries(p) * rows_per_query(p), kRows);
  return teams.block_warps() * (shape.ring_bytes(teams.stages) +
                                (teams.channel_parts > 1 ? shape.exchange_bytes() : 0)) +
         (cluster_of(variant) > 1 ? shape.inbox_bytes(rows, teams.channel_parts) : 0);
}

}  // namespace foveal::cuda::sm90::stream
