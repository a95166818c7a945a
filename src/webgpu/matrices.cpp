#include "webgpu/matrices.hpp"

#include "webgpu/shapes.hpp"

namespace foveal::webgpu {
namespace {

/// How q, k, v and the probabilities become the factors of matrices.
enum class Factors {
  /// The caches are f16, and are staged as they are.
  raw,
  /// One f16 in a scaled row is as precise as the result.
  scaled,
  /// It takes two.
  split,
  f32,
};

Factors factors_for(const Problem& p, const Facts& facts) {
  const bool is_f16 = p.k.dtype == DType::f16 && p.v.dtype == DType::f16;
  // Rounding a dequantized cache to f16 would use up all that an f16 result may be off.
  const bool needs_more = p.q.dtype == DType::f32 || (p.q.dtype == DType::f16 && !is_f16);
  if (!facts.f16_matrices || (needs_more && facts.f32_matrices)) return Factors::f32;
  if (needs_more) return Factors::split;
  return p.q.dtype == DType::f16 && has_fast_formats(p) ? Factors::raw : Factors::scaled;
}

/// As the other kernels', it is a round number that only ranks the routes.
double efficiency_of(Factors factors, const MatrixTile& tile, const Facts& facts) {
  // A CPU only imitates matrices.
  if (facts.power == Power::software) return 0.1;
  constexpr std::array kByFactors{4.0, 3.0, 1.4, 1.4};
  return kByFactors.at(static_cast<int>(factors)) * (tile.rows < 64 ? 0.7 : 1);
}

Tiling tiling_of(const Problem& p, const Facts& facts, int number) {
  const MatrixTile& tile = kMatrixTiles.at(number);
  const Factors factors = factors_for(p, facts);
  const MatrixShape shape = factors == Factors::f32 ? facts.f32_matrices : facts.f16_matrices;
  const int subgroups = tile.threads / facts.subgroup_size;
  const int row_shares = std::min(subgroups, tile.rows / shape.m);
  const int column_shares =
      std::min(subgroups / row_shares, std::min(tile.keys, tile.columns) / shape.n);
  const Kernel kernel{"flash",
                      {{"MATRICES", 1},
                       {"MATRIX_M", shape.m},
                       {"MATRIX_N", shape.n},
                       {"MATRIX_K", shape.k},
                       {"RAW", factors == Factors::raw},
                       {"SPLIT", factors == Factors::split},
                       {"F32_FACTORS", factors == Factors::f32},
                       {"DEFERS", tile.vectors == 1},
                       {"OVERLAYS", tile.dot_stride() > tile.weight_stride()},
                       {"ROOM", tile.room()},
                       {"THREADS", tile.threads},
                       {"LANES", MatrixTile::kLanes},
                       {"ROWS", tile.rows},
                       {"KEYS", tile.keys},
                       {"OCTETS", tile.channels / kOctet / MatrixTile::kLanes},
                       {"COLUMNS", tile.columns},
                       {"ROW_SHARES", row_shares},
                       {"COLUMN_SHARES", column_shares},
                       {"WIDE", p.d > tile.channels},
                       // A GPU keeps unrolled matrices in registers. A CPU makes long code of each.
                       {"UNROLLS", facts.power != Power::software}},
                      true};
  const int slices = ceil_div(p.dv, tile.channels);
  const Scheme scheme{.kernel = kernel,
                      .grid = {tile.rows, tile.keys, slices},
                      .efficiency = efficiency_of(factors, tile, facts)};
  // So few of these workgroups run at once that a half-empty last round is worth another split.
  constexpr double kSpareSplits = 0.75;
  return {number, tile.threads, 1, slices * tile.channels, scheme, kSpareSplits};
}

std::vector<Tiling> tilings_for(int channels, const Problem& p, const Facts& facts) {
  const int vectors = factors_for(p, facts) >= Factors::split ? 2 : 1;
  const auto is_usable = [&](const MatrixTile& tile) {
    return tile.vectors == vectors && tile.threads % facts.subgroup_size == 0;
  };
  std::vector<Tiling> tilings;
  for (const int number : tiles_for(channels, kMatrixTiles, facts, is_usable)) {
    tilings.push_back(tiling_of(p, facts, number));
  }
  return tilings;
}

}  // namespace

Refusal lacks_matrices(const Facts& facts) {
  if (facts.f16_matrices || facts.f32_matrices) return {};
  return "it needs subgroup matrices";
}

std::vector<Tiling> matrix_tilings(const Problem& p, const Facts& facts) {
  return tilings_for(std::max(p.d, p.dv), p, facts);
}

std::vector<Tiling> matrix_pass_tilings(const Problem& p, const Facts& facts) {
  // A pass computes nothing twice for a narrower tile, which has more rows.
  constexpr int kMostChannels = 128;
  // It stages its queries anew for each block, and keeps a share of the fused kernel's rate.
  constexpr double kShare = 0.6;
  std::vector<Tiling> tilings = tilings_for(std::min(std::max(p.d, p.dv), kMostChannels), p, facts);
  for (Tiling& tiling : tilings) tiling.scheme.efficiency *= kShare;
  return tilings;
}

}  // namespace foveal::webgpu
