// The Blackwell kernel under the model, in the shape that FOVEAL_PART names.
#include "cuda/sm100/kernel.cuh"

namespace foveal::cuda::sm100 {

static_assert(std::is_same_v<Mailbox, model::Mailbox>,
              "the model has to be first on the include path");

template Kernel find_kernel<FOVEAL_PART>(DType, bool);

}  // namespace foveal::cuda::sm100
