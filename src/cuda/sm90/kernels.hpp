// The host's way to the compiled Hopper kernels.
#pragma once

#include "cuda/sm90/shapes.hpp"
#include "cuda/tma/arguments.hpp"

namespace foveal::cuda::sm90 {

struct Kernel {
  const void* function = nullptr;
  int threads = 0;
  int shared_bytes = 0;
};

/// Part `Part` of the build holds the shapes whose index leaves that remainder.
template <int Part>
Kernel find_kernel(int shape, DType dtype, Scores kind, Blocks blocks);

}  // namespace foveal::cuda::sm90
