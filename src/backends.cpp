// The one place that knows every back end.
#include <array>

#include "cpu/backend.hpp"
#ifdef FOVEAL_WITH_CUDA
#include "cuda/backend.hpp"
#endif
#ifdef FOVEAL_WITH_WEBGPU
#include "webgpu/backend.hpp"
#endif
#ifdef FOVEAL_WITH_HIP
#include "hip/backend.hpp"
#endif
#ifdef FOVEAL_WITH_METAL
#include "metal/backend.hpp"
#endif

namespace foveal {

std::span<const Backend* const> backends() {
  static const std::array all{
      &cpu::backend(),
#ifdef FOVEAL_WITH_CUDA
      &cuda::backend(),
#endif
#ifdef FOVEAL_WITH_WEBGPU
      &webgpu::backend(),
#endif
#ifdef FOVEAL_WITH_HIP
      &hip::backend(),
#endif
#ifdef FOVEAL_WITH_METAL
      &metal::backend(),
#endif
  };
  return all;
}

}  // namespace foveal
