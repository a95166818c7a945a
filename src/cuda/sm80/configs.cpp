#include "cuda/sm80/configs.hpp"

#include <bit>
#include <utility>

#include "cuda/runtime/runtime.hpp"

namespace foveal::cuda::sm80 {
namespace {

constexpr int kPrefillWarps = 4;
constexpr int kShortWorkersPerBlock = 4;
/// What every multiprocessor from Ampere on has, in each of its four partitions.
constexpr int kRegistersPerLane = 512;
constexpr int kReservedSharedBytes = 1024;
/// With fewer keys a pass over the mask costs more than it saves.
constexpr int kLeastListedKeys = 256;

// The cost model. It was fitted on an H100, and only has to rank this kernel's shapes.
constexpr double kMemoryLatency = 0.7e-6;
/// How much longer a block takes with score options.
constexpr double kScoringFactor = 1.4;
/// The same in a flexible shape for converting ggml's blocks, for converting any other cache, and
/// for a warp that copies all by itself.
constexpr double kBlockedCacheFactor = 1.9;
constexpr double kConvertingFactor = 1.15;
constexpr double kLoneWarpFactor = 1.4;
/// One multiprocessor's FLOP/s with `mma.sync` on 16-bit operands. Only an H100 has run this code.
constexpr double kA100FlopRate = 2.9e12;
constexpr double kHopperFlopRate = 4.9e12;
constexpr double kConsumerFlopRate = 1.5e12;

bool fits(const Problem& p, const WorkerConfig& config) {
  return worker_bytes(p, config) <= kMostSharedBytes;
}

/// Of the shapes for which `suits(index)`, those that take the fewest launches and then have the
/// fewest channels.
template <class Suits>
std::vector<int> closest_shapes(const Problem& p, Suits suits) {
  const Math math = math_for(p);
  const auto misfit = [&](int index) {
    return std::pair{ceil_div(p.dv, kShapes[index].dv), kShapes[index].dv};
  };
  std::vector<int> found;
  for (int index = 0; index < std::ssize(kShapes); ++index) {
    if (kShapes[index].math != math) continue;
    if (!found.empty() && misfit(index) > misfit(found.front())) continue;
    if (!suits(index) || kernel_for(p, index) == nullptr) continue;
    if (!found.empty() && misfit(index) < misfit(found.front())) found.clear();
    found.push_back(index);
  }
  return found;
}

double slowdown(const Problem& p, const WorkerConfig& config) {
  const double scoring = p.has_general_scores() ? kScoringFactor : 1;
  if (kShapes[config.shape].is_fixed()) return scoring;
  const double converting = p.v.dtype == p.q.dtype  ? 1
                            : is_blocked(p.v.dtype) ? kBlockedCacheFactor
                                                    : kConvertingFactor;
  return scoring * converting * (config.warps == 1 ? kLoneWarpFactor : 1);
}

double flop_rate(const Gpu& device) {
  if (device.architecture == 80) return kA100FlopRate;
  return device.architecture >= 90 && device.architecture < 110 ? kHopperFlopRate
                                                                : kConsumerFlopRate;
}

}  // namespace

const void* kernel_for(const Problem& p, int shape) {
  static constexpr auto kParts = []<int... Part>(std::integer_sequence<int, Part...>) {
    return std::array{&find_kernel<Part>...};
  }
  (std::make_integer_sequence<int, FOVEAL_SM80_PARTS>());
  return kParts[shape % FOVEAL_SM80_PARTS](shape, p.q.dtype, bool{p.dropout});
}

std::vector<WorkerConfig> configs_for(const Problem& p, Family family) {
  std::vector<int> flexible = closest_shapes(
      p, [&](int index) { return !kShapes[index].is_fixed() && fits(p, {.shape = index}); });
  // The size of a block decides the order of the sums, and nothing else in a shape does.
  if (p.batch_invariant && flexible.empty()) return {};
  if (p.batch_invariant) flexible.resize(1);

  std::vector<WorkerConfig> configs;
  const auto add_fixed = [&](int warps) {
    const auto suits = [&](int index) {
      const Shape& shape = kShapes[index];
      return shape.warps == warps && suits_fixed_shape(p, shape) &&
             (!p.batch_invariant || shape.block_keys == kShapes[flexible[0]].block_keys);
    };
    for (const int shape : closest_shapes(p, suits)) configs.push_back({shape, warps});
  };
  const auto add_flexible = [&](int warps) {
    for (const int shape : flexible) {
      WorkerConfig config{shape, warps};
      while (!fits(p, config)) config.warps /= 2;
      if (configs.empty() || configs.back().number() != config.number()) configs.push_back(config);
    }
  };
  const int64_t rows = int64_t{planned_queries(p)} * p.group();
  if (family != Family::prefill || p.batch_invariant) {
    const bool works_alone =
        family == Family::short_sequences || rows <= kFragmentRows || p.q_offsets;
    add_fixed(1);
    add_flexible(works_alone ? 1 : 2);
  }
  if (family == Family::prefill) {
    add_fixed(kPrefillWarps);
    add_flexible(kPrefillWarps);
  }
  return configs;
}

int workers_per_block(const Problem& p, const WorkerConfig& config, Family family) {
  if (family != Family::short_sequences) return 1;
  return std::min(kMostSharedBytes / worker_bytes(p, config), kShortWorkersPerBlock);
}

TileShape tile_shape(const Problem& p, const WorkerConfig& config, Family family) {
  const Shape& shape = kShapes[config.shape];
  const Gpu& device = gpu(p.device);
  const int block_workers = workers_per_block(p, config, family);
  const int blocks_by_registers =
      4 * (kRegistersPerLane / round_up(shape.registers, 8)) / (block_workers * config.warps);
  const int blocks_by_memory = (device.shared_bytes + kReservedSharedBytes) /
                               (block_workers * worker_bytes(p, config) + kReservedSharedBytes);
  // Page lookups and short jobs leave gaps that only more workers fill.
  const int most_workers = p.is_ragged() ? kMostWorkers : shape.most_workers;
  const int resident_workers =
      std::min(block_workers * std::min(blocks_by_registers, blocks_by_memory), most_workers);

  const int rows = config.warps * shape.fragments * kFragmentRows;
  const double flops = 2.0 * rows * shape.block_keys * (room_for_keys(p, shape) + shape.dv);
  const double products = shape.math == Math::split ? 6 : 1;
  const double rate = shape.efficiency * flop_rate(device) / (products * slowdown(p, config));
  // One warp keeps a quarter of a multiprocessor busy at most half of the time.
  const double share = std::min(1.0 / resident_workers, config.warps / 8.0);
  const int launches = ceil_div(p.dv, shape.dv);
  return {
      .slab_rows = rows,
      .slabs = 1,
      .block_keys = shape.block_keys,
      // Dropout goes by whole patches where a block is made of them. Eight entries of a bias are
      // loaded together.
      .key_alignment = p.dropout && shape.block_keys % (2 * kPatchStep) == 0 ? 2 * kPatchStep
                       : p.bias                                              ? 8
                                                                             : 1,
      .workers = resident_workers * device.multiprocessors,
      .block_seconds = launches * std::max(flops / (share * rate), kMemoryLatency / shape.stages),
      .tile_seconds = launches * 4 * kMemoryLatency,
      .skips_blocks = family == Family::prefill && shape.can_skip_blocks() &&
                      p.max_keys >= kLeastListedKeys &&
                      has_use_for_block_lists(p, rows, shape.block_keys)};
}

}  // namespace foveal::cuda::sm80
