// The HIP kernels on the model of one AMD GPU.
#include "shader/amd.hpp"

namespace {

namespace model = foveal::model;
namespace shader = foveal::shader;
using foveal::DeviceKind;

model::Counts launch(void* kernel, const void* arguments, kernels::Features /*in the arguments*/,
                     const model::Launch& launch) {
  return model::run(launch, [=] { reinterpret_cast<void (*)(const void*)>(kernel)(arguments); });
}

}  // namespace

#if defined(__GFX11__)
FOVEAL_MODULE_EXPORT const model::Module foveal_module{"gfx1100", DeviceKind::hip, shader::kRdna3,
                                                       launch};
#elif defined(__GFX12__)
FOVEAL_MODULE_EXPORT const model::Module foveal_module{"gfx1201", DeviceKind::hip, shader::kRdna4,
                                                       launch};
#else
FOVEAL_MODULE_EXPORT const model::Module foveal_module{"gfx942", DeviceKind::hip, shader::kCdna3,
                                                       launch};
#endif

#include "hip/decomposed.hip"
#include "hip/kernels.hip"
