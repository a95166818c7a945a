#include "webgpu/families.hpp"

#include <bit>

#include "webgpu/launch.hpp"
#include "webgpu/matrices.hpp"
#include "webgpu/shapes.hpp"

namespace foveal::webgpu {
namespace {

constexpr int kShortLength = 32;
constexpr int kNarrowChannels = 32;
constexpr int kBroadcastChannels = 128;
/// The scores of a tile's rows have to fit the workspace.
constexpr int kMostMaterializedKeys = 1 << 17;

// Each kernel's rate as a share of the flash kernel's with tiles of 64 rows. They are round numbers
// that only rank the routes, and no script fits them. `foveal tune` measures a call instead.
constexpr double kSmallTileEfficiency = 0.7;
constexpr double kDecodeEfficiency = 0.4;
constexpr double kNarrowEfficiency = 0.4;
constexpr double kBroadcastEfficiency = 0.15;
constexpr double kScalarEfficiency = 0.03;

int power_of_two(int least) { return static_cast<int>(std::bit_ceil<unsigned>(least)); }
int octets_of(int channels) { return ceil_div(channels, kOctet); }
int widest(const Problem& p) { return std::max(p.d, p.dv); }
int64_t rows_per_head(const Problem& p) { return int64_t{p.expected_queries} * p.group(); }

Refusal lacks_nothing(const Facts& /*facts*/) { return {}; }

/// The rows of a tile share their keys, so only the scalar route takes lists of them. Only it and
/// the decode route sum a row in the order that batch invariance needs.
constexpr Features kServes =
    kMasksAndScores | kBlockMask | kRaggedBatches | kEveryFormat | kQkvBias;

Refusal declines_nothing(const Problem& /*p*/) { return {}; }

Tiling block_tiling(const Problem& p, int tile, const BlockShape& shape) {
  const int slices = ceil_div(p.dv, shape.width());
  const Kernel kernel{"flash",
                      {{"THREADS", shape.threads},
                       {"LANES", shape.lanes},
                       {"ROWS", shape.rows},
                       {"KEYS", shape.keys},
                       {"OCTETS", shape.octets},
                       {"CHUNK", shape.chunk},
                       {"VALUE_KEYS", shape.value_keys}}};
  const double efficiency = shape.rows < 64 ? kSmallTileEfficiency : 1;
  return {tile,
          shape.threads,
          1,
          slices * shape.width(),
          {kernel, {shape.rows, shape.keys, slices}, efficiency}};
}

std::vector<Tiling> block_tilings(const Problem& p, const Facts& facts,
                                  std::span<const BlockShape> shapes) {
  std::vector<Tiling> tilings;
  for (const int tile :
       tiles_for(p.dv, shapes, facts, [](const BlockShape& /*any*/) { return true; })) {
    tilings.push_back(block_tiling(p, tile, shapes[tile]));
  }
  return tilings;
}

std::vector<Tiling> flash_tilings(const Problem& p, const Facts& facts) {
  return block_tilings(p, facts, kFlashShapes);
}

std::vector<Tiling> fused_flash_tilings(const Problem& p, const Facts& facts) {
  std::vector<Tiling> tilings = flash_tilings(p, facts);
  std::ranges::stable_partition(tilings,
                                [](const Tiling& t) { return t.tile == kPreferredFlashTile; });
  return tilings;
}

std::vector<Tiling> short_tilings(const Problem& p, const Facts& facts) {
  std::vector<Tiling> tilings = block_tilings(p, facts, kShortShapes);
  std::erase_if(tilings, [&](const Tiling& t) { return t.scheme.grid.step_keys < p.max_keys; });
  return tilings;
}

template <Scores Kind, auto Tilings = flash_tilings>
std::vector<Tiling> materialized_tilings(const Problem& p, const Facts& facts) {
  std::vector<Tiling> tilings = Tilings(p, facts);
  // Work can be cut down to one tile, but its scores stay in one binding.
  std::erase_if(tilings, [&](const Tiling& tiling) {
    const Grid& grid = tiling.scheme.grid;
    return round_up<int64_t>(p.max_keys, grid.step_keys) * grid.tile_rows * 4 >
           bindable_bytes(facts);
  });
  tilings.resize(std::min<size_t>(tilings.size(), 1));
  for (Tiling& tiling : tilings) tiling.scheme.scores = Kind;
  return tilings;
}

Refusal declines_materializing(const Problem& p) {
  if (p.max_keys > kMostMaterializedKeys) return "it stores the scores of at most 131,072 keys";
  return {};
}

std::vector<Tiling> decode_tilings(const Problem& p, const Facts& facts) {
  const int lanes = power_of_two(octets_of(p.dv));
  const int octets = *std::ranges::lower_bound(kDecodeOctets, octets_of(p.d));
  const int rows = rows_per_head(p) > 4 && !p.batch_invariant ? 8 : 4;
  std::vector<Tiling> tilings;
  for (int tile = 0; tile < std::ssize(kDecodeShapes); ++tile) {
    const DecodeShape& shape = kDecodeShapes[tile];
    if (shape.rows > rows || shape.workgroup_bytes(octets) > facts.workgroup_bytes) continue;
    if (!tilings.empty() && shape.rows > tilings[0].scheme.grid.tile_rows) tilings.clear();
    const Kernel kernel{"decode",
                        {{"THREADS", kThreads},
                         {"ROWS", shape.rows},
                         {"KEYS", shape.keys},
                         {"KEY_THREADS", shape.key_threads},
                         {"BATCH", shape.batch},
                         {"OCTETS", octets}}};
    const Grid grid{.tile_rows = shape.rows, .step_keys = shape.keys, .lanes = lanes};
    const int sums = std::min(kThreads / lanes, shape.keys / shape.batch);
    tilings.push_back({tile, kThreads, sums, lanes * kOctet, {kernel, grid, kDecodeEfficiency}});
  }
  return tilings;
}

std::vector<Tiling> narrow_tilings(const Problem& p, const Facts& /*facts*/) {
  const int octets = widest(p) <= 2 * kOctet ? 2 : 4;
  std::vector<Tiling> tilings;
  for (int tile = 0; tile < std::ssize(kNarrowRows); ++tile) {
    const int rows = kNarrowRows[tile];
    if (rows > 2 * std::max<int64_t>(rows_per_head(p), 1)) continue;
    const Kernel kernel{"narrow", {{"THREADS", kThreads}, {"OCTETS", octets}}};
    const int lanes = kThreads / rows;
    tilings.push_back(
        {tile, kThreads, lanes, octets * kOctet, {kernel, {rows, 4 * lanes}, kNarrowEfficiency}});
  }
  return tilings;
}

std::vector<Tiling> broadcast_tilings(const Problem& p, const Facts& /*facts*/) {
  constexpr int kRows = 64;
  const int octets = widest(p) <= 64 ? 8 : 16;
  const Kernel kernel{"broadcast", {{"THREADS", kRows}, {"OCTETS", octets}}, true};
  return {{0, kRows, 1, octets * kOctet, {kernel, {kRows, 4}, kBroadcastEfficiency}}};
}

std::vector<Tiling> scalar_tilings(const Problem& p, const Facts& /*facts*/) {
  const int lanes = power_of_two(octets_of(p.dv));
  const Kernel kernel{"scalar", {{"THREADS", kThreads}, {"EXTRA", p.extra ? 1 : 0}}};
  const Grid grid{.step_keys = kThreads, .lanes = lanes};
  return {{0, kThreads, kThreads / lanes, lanes * kOctet, {kernel, grid, kScalarEfficiency}}};
}

}  // namespace

const Family kDecode{"webgpu.decode",
                     "A few rows over split keys, and every batch-invariant call that it can take",
                     Evidence::hardware,
                     kServes | kBatchInvariance,
                     lacks_nothing,
                     declines_nothing,
                     decode_tilings};

const Family kShort{"webgpu.short",
                    "A whole head in one workgroup, for up to 32 queries and keys",
                    Evidence::hardware,
                    kServes,
                    lacks_nothing,
                    [](const Problem& p) -> Refusal {
                      if (std::max(p.expected_queries, p.max_keys) > kShortLength) {
                        return "it takes at most 32 queries and keys";
                      }
                      return {};
                    },
                    short_tilings};

const Family kNarrow{"webgpu.narrow",
                     "Threads that divide the keys, for head sizes up to 32",
                     Evidence::hardware,
                     kServes - Features{Feature::fp8_bf16},
                     lacks_nothing,
                     [](const Problem& p) -> Refusal {
                       if (widest(p) > kNarrowChannels) return "it takes head sizes up to 32";
                       return {};
                     },
                     narrow_tilings};

const Family kFlash{"webgpu.flash",     "Prompts, in register blocks fed from workgroup memory",
                    Evidence::hardware, kServes,
                    lacks_nothing,      declines_nothing,
                    fused_flash_tilings};

const Family kBroadcast{
    "webgpu.broadcast",
    "Prompts, with keys shared by subgroup broadcast",
    Evidence::hardware,
    (kServes - kEveryFormat) | kGgmlCaches,
    [](const Facts& facts) { return facts.has_subgroups ? Refusal{} : "it needs subgroups"; },
    [](const Problem& p) -> Refusal {
      if (widest(p) > kBroadcastChannels) return "it takes head sizes up to 128";
      if (!has_fast_formats(p)) return "it takes aligned rows of floats, q8_0 or q4_0";
      return {};
    },
    broadcast_tilings};

const Family kMaterialized{"webgpu.materialized",
                           "Score product, softmax and value product, in three passes",
                           Evidence::hardware,
                           kServes,
                           lacks_nothing,
                           declines_materializing,
                           materialized_tilings<Scores::separate>};

const Family kFolded{"webgpu.folded",
                     "Materialized scores, with the softmax folded into the value pass",
                     Evidence::hardware,
                     kServes,
                     lacks_nothing,
                     declines_materializing,
                     materialized_tilings<Scores::folded>};

const Family kMatrix{"webgpu.matrix",    "Prompts, with both products on subgroup matrices",
                     Evidence::hardware, kServes,
                     lacks_matrices,     declines_nothing,
                     matrix_tilings};

const Family kMaterializedMatrix{"webgpu.materialized.matrix",
                                 "Materialized scores with a folded softmax, on subgroup matrices",
                                 Evidence::hardware,
                                 kServes,
                                 lacks_matrices,
                                 declines_materializing,
                                 materialized_tilings<Scores::folded, matrix_pass_tilings>};

const Family kScalar{"webgpu.scalar",    "One row a workgroup, for any shape or layout",
                     Evidence::hardware, kServes | kBatchInvariance | kListedKeys,
                     lacks_nothing,      declines_nothing,
                     scalar_tilings};

}  // namespace foveal::webgpu
