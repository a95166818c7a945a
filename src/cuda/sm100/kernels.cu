// The Blackwell kernel in the shape that FOVEAL_PART names.
#include "cuda/sm100/kernel.cuh"

namespace foveal::cuda::sm100 {

template Kernel find_kernel<FOVEAL_PART>(DType, bool);

}  // namespace foveal::cuda::sm100
