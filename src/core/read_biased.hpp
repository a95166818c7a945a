#pragma once

#include <span>

#include "core/problem.hpp"

namespace foveal {

/// Reads one row of q, k or v on the host, with its part of `qkv_bias`.
template <class T>
void read_biased(const Rows& rows, const View<2>& bias, Slot slot, int head, std::span<T> to) {
  if (rows.dtype == DType::f32 && rows.has_adjacent_channels() && !rows.scales) {
    const std::byte* row = rows.row(slot, head);
    for (size_t c = 0; c < to.size(); ++c) to[c] = load<float>(row + c * sizeof(float));
  } else if (rows.dtype == DType::f64) {
    const std::byte* row = rows.row(slot, head);
    for (int c = 0; c < std::ssize(to); ++c) {
      to[c] = static_cast<T>(load<double>(row + c * rows.channel_stride));
    }
  } else {
    for (int c = 0; c < std::ssize(to); ++c) to[c] = rows.number(slot, head, c);
  }
  for (int c = 0; bias && c < std::ssize(to); ++c) to[c] += bias.number(head, c);
}

}  // namespace foveal
