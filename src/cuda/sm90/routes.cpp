#include "cuda/sm90/routes.hpp"

#include <algorithm>
#include <utility>

#include "core/fail.hpp"
#include "cuda/schedule/route.hpp"
#include "cuda/sm90/fp8_rules.hpp"
#include "cuda/sm90/kernels.hpp"

namespace foveal::cuda::sm90 {
namespace {

enum class Family { prefill, decode, fp8 };

constexpr int kMaxHeadSize = 256;
constexpr int kMaxFp8QueryHeadSize = 128;
constexpr int kMaxDecodeRows = 2 * kSlabRows;
/// Keys that start a block must be a multiple of this for TMA to load their bias.
constexpr int kBiasAlignment = 8;
constexpr int kMaxBiasedHeadSize = 128;

/// The share of the memory's rate that two warps reach when they gather.
constexpr double kGatheredShare = 0.87;
/// The share of a prompt's rate that is left beside them.
constexpr double kGatheringShare = 0.78;

// What a tile costs beside its blocks, fitted on an H100 to short prompts.
constexpr double kTileSeconds = 0.8e-6;
/// For a shape whose next queries cannot be loaded until the tile ends.
constexpr double kUnoverlappedTileSeconds = 3.3e-6;
/// A decode over fp8 loads, widens and multiplies its first block one after the other.
constexpr double kFp8DecodeTileSeconds = 6e-6;
/// For each slab and channel of the output, and for each slab and key of the last block.
constexpr double kSecondsPerColumn = 2e-9;
/// For each key of a block that reads a dense mask itself, fitted on an H100 to decoding steps.
constexpr double kSecondsPerMaskedKey = 15e-9;

/// Block-sparse masks come in squares of 64 or 128, which tiles of 192 rows straddle. This share of
/// their rate is counted, between the 1 of smooth masks and the 0.5 of scattered squares.
constexpr double kStraddlingShare = 0.85;

/// With four heads in a slab a tile has only 48 queries. That tips the choice, unless the mask is
/// known to be squares.
bool straddles_squares(const Problem& p) {
  return p.group() % 4 != 0 || (p.block_mask && p.block_mask.partial_blocks == 0);
}

bool has_only_a_bias_for_tma(const Problem& p) {
  return p.bias && p.bias.dtype == p.q.dtype && p.softcap == 0 && !p.alibi && !p.mask &&
         !p.block_mask && !p.tree_mask && p.batch > 0 && p.max_queries > 0 && p.max_keys > 0 &&
         !misfit("bias", bias_rows(p)) && (!p.page_table || p.k.token_count % kBiasAlignment == 0);
}

Fp8 fp8_of(const Problem& p) {
  if (p.k.dtype != DType::fp8) return p.k.scales || p.v.scales ? Fp8::widened : Fp8::none;
  return p.q.dtype == DType::fp8 ? Fp8::all : Fp8::cache;
}

/// A decode step would spend more on sorting its mask than it could save.
Blocks blocks_of(const Problem& p, const Shape& shape) {
  const bool can_skip = shape.slabs > 1 && shape.fp8 == Fp8::none;
  return can_skip && has_use_for_block_lists(p, shape.slabs * kSlabRows, shape.block_keys)
             ? Blocks::listed
             : Blocks::all;
}

Scores scores_of(const Problem& p, const Shape& shape) {
  if (p.dropout) return Scores::dropped;
  if (shape.slabs > 1 && shape.fp8 == Fp8::none && std::max(p.d, p.dv) <= kMaxBiasedHeadSize &&
      has_only_a_bias_for_tma(p)) {
    return Scores::biased;
  }
  const bool applies_mask = blocks_of(p, shape) == Blocks::listed && has_mask_bits(p);
  return has_plain_scores(p, applies_mask) ? Scores::plain : Scores::general;
}

template <int... Part>
constexpr auto finders(std::integer_sequence<int, Part...> /*parts*/) {
  return std::array{&find_kernel<Part>...};
}

Kernel kernel_for(const Problem& p, int shape, bool shares_prefixes = false) {
  static constexpr auto kFinders = finders(std::make_integer_sequence<int, FOVEAL_SM90_PARTS>());
  const Blocks blocks = shares_prefixes ? Blocks::cascaded : blocks_of(p, kShapes[shape]);
  return kFinders[shape % FOVEAL_SM90_PARTS](shape, p.out.dtype, scores_of(p, kShapes[shape]),
                                             blocks);
}

bool gathers(const Problem& p, const Shape& shape) {
  const bool has_whole_pieces =
      row_bytes(p.k.dtype, p.d) % 16 == 0 && row_bytes(p.v.dtype, p.dv) % 16 == 0;
  return box_keys(p, shape.block_keys) < kLeastBoxKeys && has_whole_pieces &&
         is_in_reach_of_gathers(p);
}

int key_alignment(const Problem& p, const Shape& shape) {
  if (p.dropout) return 2 * kPatchStep;
  if (!p.page_table) return p.bias ? kBiasAlignment : 1;
  return gathers(p, shape) ? 1 : box_keys(p, shape.block_keys);
}

/// Shapes of one slab are for decoding. Over an fp8 cache they belong to the route of the others.
bool is_in_family(const Problem& p, const Shape& shape, Family family) {
  if (family != Family::fp8) return (shape.slabs == 1) == (family == Family::decode);
  return shape.slabs > 1 || (!p.batch_invariant && !too_long_for_decoding(p, kMaxDecodeRows));
}

/// Whether scales can be applied outside the products: one for a query, one for a head's keys.
bool has_coarse_scales(const Problem& p) {
  return (!p.q.scales || p.q.channels_per_scale >= p.d) && has_head_scale(p, p.k) &&
         has_head_scale(p, p.v);
}

/// `Variant::tile` is an index into `kShapes`.
template <Family F>
struct Kernels : ScheduledKernels {
  static Refusal declines(const Problem& p) {
    if (Refusal reason = misfit(p, F == Family::fp8)) return reason;
    if (const int most = p.q.dtype == DType::fp8 ? kMaxFp8QueryHeadSize : kMaxHeadSize;
        std::max(p.d, p.dv) > most) {
      return fmt::format("it needs head sizes up to {}, not {} and {}", most, p.d, p.dv);
    }
    if (!has_coarse_scales(p))
      return "it needs at most one scale for each query and for each head of the cache";
    if (p.batch_invariant && (p.k.scales || p.v.scales) && !p.page_table) {
      // For a single key a scale for each token is one for each head, so a length would pick the
      // route.
      return "under batch_invariant it takes a scaled cache only if it is paged";
    }
    return F == Family::decode ? too_long_for_decoding(p, kMaxDecodeRows) : std::nullopt;
  }

  /// The family's shapes for the smallest head sizes that hold the problem's.
  static std::vector<int> tiles(const Problem& p) {
    std::vector<int> found;
    // Up to head size 64 the exponentials set the pace, so a better tile outweighs a narrower one.
    const auto width = [](int index) {
      return std::max(kShapes[index].d + kShapes[index].dv, 128);
    };
    for (int index = 0; index < std::ssize(kShapes); ++index) {
      const Shape& shape = kShapes[index];
      const bool fits = is_in_family(p, shape, F) && shape.fp8 == fp8_of(p) && shape.d >= p.d &&
                        shape.dv >= p.dv && kernel_for(p, index).function != nullptr;
      if (!fits || (!found.empty() && width(index) > width(found.front()))) continue;
      if (!found.empty() && width(index) < width(found.front())) found.clear();
      found.push_back(index);
    }
    // The shape decides the order of the sums, so lengths must have no say in it.
    if (p.batch_invariant && !found.empty()) return {found.front()};
    return found;
  }

  static TileShape tile_shape(const Problem& p, int index) {
    const Shape& shape = kShapes[index];
    const double flops = 2.0 * shape.slabs * kSlabRows * shape.block_keys * (shape.d + shape.dv);
    const bool skips_blocks = blocks_of(p, shape) == Blocks::listed;
    const bool straddles = skips_blocks && shape.slabs == 3 && straddles_squares(p);
    const double efficiency = shape.efficiency * (straddles ? kStraddlingShare : 1) *
                              (gathers(p, shape) && shape.slabs > 1 ? kGatheringShare : 1);
    const double bytes = 1.0 * stride_bytes(p.k.dtype) * shape.block_keys * (p.d + p.dv);
    // With the rows of just one slab, sorting the mask is no cheaper.
    const bool reads_mask = p.mask && !skips_blocks && too_long_for_decoding(p, kSlabRows);
    const double masking = reads_mask ? shape.block_keys * kSecondsPerMaskedKey : 0;
    return {
        .slab_rows = kSlabRows,
        .slabs = shape.slabs,
        .block_keys = shape.block_keys,
        .key_alignment = key_alignment(p, shape),
        .workers = gpu(p.device).multiprocessors,
        .block_seconds = std::max(flops / (efficiency * kFlopRate) + masking, bytes / kLoadRate),
        .tile_seconds = (shape.has_spare_queries() || shape.slabs == 1 ? kTileSeconds
                                                                       : kUnoverlappedTileSeconds) +
                        shape.slabs * (shape.dv + shape.block_keys) * kSecondsPerColumn +
                        (shape.splits_evenly() ? kFp8DecodeTileSeconds : 0),
        .memory_share = gathers(p, shape) ? kGatheredShare : 1,
        .skips_blocks = skips_blocks,
        .can_split_evenly = shape.splits_evenly(),
        .can_share_prefixes = shape.serves(scores_of(p, shape), Blocks::cascaded),
        .clips_heads = !skips_blocks && !p.dropout};
  }

  static void launch(const Problem& p, int tile, const Schedule& schedule, const Context& context) {
    const Shape& shape = kShapes[tile];
    TmaArguments arguments = describe(p, schedule, box_keys(p, shape.block_keys));
    arguments.gathers = gathers(p, shape);
    if (shape.has_spare_queries()) describe_output(arguments);
    if (scores_of(p, shape) == Scores::biased) describe_bias(arguments);
    const Kernel kernel = kernel_for(p, tile, bool{schedule.prefixes});
    cuda::launch(kernel.function, &arguments,
                 {schedule.workers, kernel.threads, kernel.shared_bytes}, p.device, context);
    finish_schedule(p, schedule, context);
  }
};

template <Family F>
Route route(std::string_view name, std::string_view summary, Features further) {
  return scheduled_route<Kernels<F>>(
      {.name = name,
       .summary = summary,
       .evidence = Evidence::hardware,
       .serves = kMasksAndScores | kBlockMask | kRaggedBatches | kTreeMask | further,
       .wrappers = {kOutputPass},
       .unavailable = unavailable});
}

}  // namespace

Refusal unavailable(Device device) {
  if (Refusal reason = absent(device)) return reason;
  if (gpu(device).architecture == 90) return std::nullopt;
  return fmt::format("it needs a Hopper GPU, not {}", gpu(device).name);
}

Route prefill_route() {
  return route<Family::prefill>("cuda.sm90.prefill",
                                "TMA and wgmma, 128 to 256 rows a tile: prompts and mixed batches",
                                kBatchInvariance | kDropout);
}

Route fp8_route() {
  return route<Family::fp8>("cuda.sm90.fp8",
                            "the same kernel over an fp8 cache, with 16-bit or fp8 queries",
                            kBatchInvariance | kFp8);
}

/// Batch invariance runs every length on the prefill route.
Route decode_route() {
  return route<Family::decode>("cuda.sm90.decode",
                               "TMA and wgmma, 64 rows a tile and split keys: short queries", {});
}

}  // namespace foveal::cuda::sm90
