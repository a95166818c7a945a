#include "cuda/sm80/teams.hpp"

#include <bit>
#include <utility>

#include "cuda/runtime.hpp"

namespace foveal::cuda::sm80 {
namespace {

constexpr int kShortTeamsPerBlock = 4;
/// What every multiprocessor from Ampere on has, in each of its four partitions.
constexpr int kRegistersPerLane = 512;
constexpr int kReservedSharedBytes = 1024;
constexpr double kMemoryLatency = 0.7e-6;

bool fits(const Problem& p, const Team& team) { return team_bytes(p, team) <= kMostSharedBytes; }

/// Of the shapes that fit, those that take the fewest launches and then have the fewest channels.
std::vector<int> closest_shapes(const Problem& p, bool fixed) {
  const Math math = math_for(p);
  const auto misfit = [&](int index) {
    return std::pair{ceil_div(p.dv, kShapes[index].dv), kShapes[index].dv};
  };
  std::vector<int> found;
  for (int index = 0; index < std::ssize(kShapes); ++index) {
    const Shape& shape = kShapes[index];
    if (shape.math != math || shape.is_fixed() != fixed) continue;
    if (!found.empty() && misfit(index) > misfit(found.front())) continue;
    if (fixed ? !suits_fixed_shape(p, shape) : !fits(p, {.shape = index})) continue;
    if (kernel_for(p, index) == nullptr) continue;
    if (!found.empty() && misfit(index) < misfit(found.front())) found.clear();
    found.push_back(index);
  }
  return found;
}

/// The nearest team that fits.
Team shrunk(const Problem& p, Team team) {
  while (team.stages > 1 && !fits(p, team)) --team.stages;
  while (!fits(p, team)) team.warps /= 2;
  return team;
}

/// One multiprocessor's rate with `mma.sync` on 16-bit operands.
double flop_rate(const Gpu& device) {
  if (device.architecture == 80) return 2.9e12;
  return device.architecture >= 90 && device.architecture < 110 ? 4.9e12 : 1.5e12;
}

}  // namespace

const void* kernel_for(const Problem& p, int shape) {
  static constexpr auto kParts = []<int... Part>(std::integer_sequence<int, Part...>) {
    return std::array{&find_kernel<Part>...};
  }
  (std::make_integer_sequence<int, FOVEAL_SM80_PARTS>());
  return kParts[shape % FOVEAL_SM80_PARTS](shape, p.q.dtype);
}

std::vector<Team> teams_for(const Problem& p, Family family) {
  std::vector<Team> teams;
  const auto add = [&](Team wanted) {
    const Team team = shrunk(p, wanted);
    if (teams.empty() || teams.back().number() != team.number()) teams.push_back(team);
  };
  if (family == Family::prefill && !p.batch_invariant) {
    for (const int shape : closest_shapes(p, true)) add({shape, kFixedWarps});
  }
  const int64_t rows = int64_t{p.max_queries} * p.group();
  const int warps_for_rows = rows <= kFragmentRows || p.q_offsets ? 1 : rows <= 32 ? 2 : 4;
  for (const int shape : closest_shapes(p, false)) {
    if (family == Family::short_sequences) {
      add({shape});
    } else if (family == Family::decode || p.batch_invariant) {
      add({shape, warps_for_rows, 2});
    }
    if (family == Family::prefill) {
      add({shape, 4});
      add({shape, 8});
    }
    if (p.batch_invariant) break;
  }
  return teams;
}

int teams_per_block(const Problem& p, const Team& team, Family family) {
  if (family != Family::short_sequences) return 1;
  return std::min(kMostSharedBytes / team_bytes(p, team), kShortTeamsPerBlock);
}

TileShape tile_shape(const Problem& p, const Team& team, Family family) {
  const Shape& shape = kShapes[team.shape];
  const Gpu& device = gpu(p.device);
  const int teams = teams_per_block(p, team, family);
  const int blocks_by_registers =
      4 * (kRegistersPerLane / round_up(shape.registers, 8)) / (teams * team.warps);
  const int blocks_by_memory = (device.shared_bytes + kReservedSharedBytes) /
                               (teams * team_bytes(p, team) + kReservedSharedBytes);
  const int resident_teams = teams * std::min(blocks_by_registers, blocks_by_memory);

  const int rows = team.warps * shape.fragments * kFragmentRows;
  const double flops = 2.0 * rows * shape.block_keys * (room_for_keys(p, shape) + shape.dv);
  const double products = shape.math == Math::split ? 6 : is_quantized(p.v.dtype) ? 2 : 1;
  const double rate = shape.efficiency * flop_rate(device) / products;
  // One warp keeps a quarter of a multiprocessor busy at most half of the time.
  const double share = std::min(1.0 / resident_teams, team.warps / 8.0);
  const int launches = ceil_div(p.dv, shape.dv);
  return {
      .slab_rows = rows,
      .slabs = 1,
      .block_keys = shape.block_keys,
      // Pairs of bias entries are loaded together.
      .key_alignment = p.bias ? 2 : 1,
      .workers = resident_teams * device.multiprocessors,
      .block_seconds = launches * std::max(flops / (share * rate), kMemoryLatency / team.stages),
      .tile_seconds = launches * 4 * kMemoryLatency};
}

}  // namespace foveal::cuda::sm80
