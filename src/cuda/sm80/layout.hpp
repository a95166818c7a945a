// How a problem's rows are brought to shared memory, and where they lie there.
#pragma once

#include "cuda/sm80/arguments.hpp"

namespace foveal::cuda::sm80 {

/// The most shared memory that every GPU from Ampere on gives a block.
inline constexpr int kMostSharedBytes = 99 * 1024;

/// One way to run the kernel.
struct WorkerConfig {
  int shape = 0;
  int warps = 1;

  /// As `Variant::tile`, whose last decimal digit is the warps.
  [[nodiscard]] int number() const { return shape * 10 + warps; }
  static WorkerConfig numbered(int tile) { return {tile / 10, tile % 10}; }
};

/// f32 queries are split. So are those over fp8 scales that change within a group of channels,
/// because the keys would otherwise have to be rounded.
Math math_for(const Problem& p);

/// Whether a fixed shape can read and write this problem's arrays.
bool suits_fixed_shape(const Problem& p, const Shape& shape);

/// The channels of a row of queries or keys in shared memory.
int room_for_keys(const Problem& p, const Shape& shape);

int worker_bytes(const Problem& p, const WorkerConfig& config);

/// All but the schedule, for the launch that computes V's channels from `first_channel` on.
Arguments arguments_for(const Problem& p, const WorkerConfig& config, int first_channel);

}  // namespace foveal::cuda::sm80
