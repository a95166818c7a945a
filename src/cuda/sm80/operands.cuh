// What both kinds of product share: matrices in shared memory, and the order of channels.
#pragma once

#include "cuda/ptx/fragment.cuh"
#include "cuda/sm80/formats.cuh"

namespace foveal::cuda::sm80 {

struct Matrix {
  const std::byte* first;
  int pitch;

  FOVEAL_DEVICE const std::byte* row(int index) const { return first + index * pitch; }

  /// The lane's address for `ldmatrix` to load 16 rows by 32 bytes, in two orders of the quarters.
  FOVEAL_DEVICE uint32_t down_first(int first_row, int byte) const {
    const int lane = lane_index();
    return shared_address(row(lane % 16) + lane / 16 * 16) + (first_row * pitch + byte);
  }
  FOVEAL_DEVICE uint32_t across_first(int first_row, int byte) const {
    const int lane = lane_index();
    return shared_address(row(lane % 8 + lane / 16 * 8) + lane / 8 % 2 * 16) +
           (first_row * pitch + byte);
  }
};

/// Calls `visit(group)` for the groups of channels of the keys.
template <class C, class Visit>
FOVEAL_DEVICE void for_each_group(const Source& keys, Visit visit) {
  if constexpr (C::kIsFixed) {
    FOVEAL_UNROLL
    for (int group = 0; group < C::kDv / kGroupChannels; ++group) visit(group);
  } else {
    // In pairs, which overlap their loads and tell the block formats how they are aligned.
    int group = 0;
#pragma unroll 1
    for (; group + 1 < keys.groups(); group += 2) {
      visit(group);
      visit(group + 1);
    }
    if (group < keys.groups()) visit(group);
  }
}

/// Quantized values deal a lane 8 adjacent channels of each group. This restores a fragment's
/// order.
template <int Channels>
FOVEAL_DEVICE void restore_channel_order(Fragment<Channels>& output) {
  FOVEAL_UNROLL
  for (int n = 0; n < Channels / 8; ++n) {
    float* values = output.values + n / 4 * 16 + n % 4;
    uint32_t words[4];
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) words[i] = __float_as_uint(values[i * 4]);
    quad_transpose(words);
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) values[i * 4] = __uint_as_float(words[i]);
  }
}

}  // namespace foveal::cuda::sm80
