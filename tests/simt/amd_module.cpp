// The HIP kernels on the model of one AMD GPU.
#include "simt/amd.hpp"

namespace {

namespace model = foveal::model;
namespace simt = foveal::simt;
using foveal::DeviceKind;

model::Counts launch(void* kernel, const void* arguments, shader::Features /*in the arguments*/,
                     const model::Launch& launch) {
  return model::run(launch, [=] { reinterpret_cast<void (*)(const void*)>(kernel)(arguments); });
}

}  // namespace

#if defined(__GFX11__)
FOVEAL_MODULE_EXPORT const model::Module foveal_module{"gfx1100", DeviceKind::hip, simt::kRdna3,
                                                       launch};
#elif defined(__GFX12__)
FOVEAL_MODULE_EXPORT const model::Module foveal_module{"gfx1201", DeviceKind::hip, simt::kRdna4,
                                                       launch};
#else
FOVEAL_MODULE_EXPORT const model::Module foveal_module{"gfx942", DeviceKind::hip, simt::kCdna3,
                                                       launch};
#endif

#include "decomposed/hip.hip"
#include "hip/kernels.hip"
