// Many short sequences, as in image windows and video frames: all keys of a head are one block.
#pragma once

#include "core/route.hpp"

namespace foveal::cuda::sm80 {

inline constexpr int kMostBatchedKeys = 64;
inline constexpr int kMostBatchedHeadSize = 128;
inline constexpr int kBatchedWarps = 4;
/// The items whose operands a thread block holds: one to compute, and one on its way.
inline constexpr int kBatchedStages = 2;

/// The keys and channels that a kernel has room for. It fills what is left with zeros.
struct BatchedShape {
  int keys;
  int channels;

  /// The padding spreads 8 rows over all banks.
  [[nodiscard]] FOVEAL_SHARED constexpr int row_bytes() const { return 2 * channels + 16; }
  /// The blocks of `kBatchedWarps` that a multiprocessor's registers are shared among.
  [[nodiscard]] FOVEAL_SHARED constexpr int blocks() const {
    return keys + channels <= 96 ? 4 : keys + channels <= 160 ? 3 : 2;
  }
};

/// An item is up to 16 queries a warp, of one head of one sequence.
struct BatchedArguments {
  Problem problem;
  Divisor query_tiles;
  Divisor sequence_items;
  Divisor group;
  int items = 0;
  /// Whether what is added to the scores, or hides them, differs between sequences or heads.
  bool terms_vary_by_sequence = false;
  bool terms_vary_by_head = false;
  FaultCode* fault_flag = nullptr;
};

/// Null if this build lacks it.
const void* batched_kernel_for(DType dtype, BatchedShape shape);

Route batched_route();

}  // namespace foveal::cuda::sm80
