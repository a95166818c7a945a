// The host's way to the compiled portable kernels.
#pragma once

#include "cuda/backward/kernel.hpp"

namespace foveal::cuda::backward::sm80 {

/// The fastest that fits in `shared_bytes`. Those for general scores take any head size.
template <DType Type>
Kernel find_kernel(int channels, Scores kind, int shared_bytes);

}  // namespace foveal::cuda::backward::sm80
