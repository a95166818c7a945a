// What the host hands the portable kernel, and how it lays out shared memory.
#pragma once

#include <algorithm>

#include "cuda/schedule/schedule.hpp"
#include "cuda/sm80/shapes.hpp"

namespace foveal::cuda::sm80 {

/// Products and scales go through a row in groups of this many channels.
inline constexpr int kGroupChannels = kBlockChannels;
/// A worker's shared memory starts with its tile's description.
inline constexpr int kHeaderBytes = 128;

/// Rows that are a multiple of 16 bytes apart, but not of 32, share no bank in `ldmatrix`.
FOVEAL_SHARED constexpr int operand_pitch(int channels, int element_bytes) {
  return channels * element_bytes + 16;
}

/// Leaves room for scales. An odd multiple of 32 bytes keeps a half warp's four rows apart.
FOVEAL_SHARED constexpr int quantized_pitch(int channels) {
  const int groups = channels / kGroupChannels;
  return round_up(channels + std::max(4 * groups, 2 * groups + 4) - 32, 64) + 32;
}

/// The bytes of a row of a fixed shape, and the most of them that one copy can move.
FOVEAL_SHARED constexpr int fixed_row_bytes(Shape shape) {
  const int groups = shape.dv / kGroupChannels;
  if (shape.format == Format::q8_0) return groups * kQ8BlockBytes;
  if (shape.format == Format::q4_0) return groups * kQ4BlockBytes;
  return shape.dv * (shape.format == Format::operand ? shape.element_bytes() : 1);
}
FOVEAL_SHARED constexpr int fixed_unit(Shape shape) {
  return std::min(fixed_row_bytes(shape) & -fixed_row_bytes(shape), 16);
}

/// The way of q, k or v into shared memory.
struct Source {
  Format format = Format::operand;
  /// A row is `pieces` of `unit` bytes, which lie `step` apart. From 4 bytes up they are copied
  /// asynchronously. With no unit, each channel is converted to f32 on its own.
  int unit = 0;
  int pieces = 0;
  int64_t step = 0;
  int first_channel = 0;
  int channels = 0;
  int64_t first_byte = 0;
  Divisor channels_per_scale;
  /// In a worker's shared memory: where the first row is, and the distance to the next.
  int offset = 0;
  int pitch = 0;
  /// Where in a row the scales of `scaled_fp8` are.
  int scales_offset = 0;

  [[nodiscard]] FOVEAL_SHARED int groups() const {
    return (channels + kGroupChannels - 1U) / kGroupChannels;
  }
};

struct Arguments {
  /// With `dv` and `out` cut down to the channels of this launch.
  Problem problem;
  Schedule schedule;
  Source q;
  Source k;
  Source v;
  Divisor page_size;
  /// The warps that share a tile. A thread block is one such worker, or several of one warp.
  int worker_warps = 1;
  int worker_bytes = 0;

  bool general_scores = false;
  bool aligned_output = false;
};

/// Part `Part` of the build holds the shapes whose index leaves that remainder.
template <int Part>
const void* find_kernel(int shape, DType dtype, bool drops);

}  // namespace foveal::cuda::sm80
