// What the host hands the Blackwell kernel.
#pragma once

#include "cuda/sm100/shapes.hpp"
#include "cuda/tma/arguments.hpp"

namespace foveal::cuda::sm100 {

/// The panels that keys or values stream through: a ring of slots, each filled and freed by itself.
struct Stream {
  int first_panel;
  int end_panel;
  int slot_panels;
  /// The panels of one block, in whole slots.
  int block_panels;
};

struct Arguments : TmaArguments {
  /// The queries come first in the pool, and a slab of them is as wide as a block of keys.
  Stream keys;
  Stream values;
  /// The values are the keys' first channels. Both streams are then the same one.
  bool shares_values;
  bool general_scores;

  /// The call itself. With listed keys, `problem` has the places in each query's list for keys.
  Problem source;
};

struct Kernel {
  const void* function = nullptr;
  int threads = 0;
  int shared_bytes = 0;
  /// The only one that it runs on.
  int architecture = 0;
};

/// Each of `kShapes` is a part of the build.
template <int ShapeIndex>
Kernel find_kernel(DType dtype, bool gathers);

}  // namespace foveal::cuda::sm100
