#pragma once

#include "core/rows.hpp"

namespace foveal::cuda {

/// Whether rows can be moved 16 bytes at a time.
inline bool has_whole_pieces(const Rows& rows) {
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(rows.data));
  return rows.has_adjacent_channels() &&
         (address | rows.outer_stride | rows.token_stride | rows.head_stride) % 16 == 0;
}

}  // namespace foveal::cuda
