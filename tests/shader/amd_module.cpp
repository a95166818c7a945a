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
constexpr shader::Family kFamily = shader::kRdna3;
#elif defined(__GFX12__)
constexpr shader::Family kFamily = shader::kRdna4;
#else
constexpr shader::Family kFamily = shader::kCdna3;
#endif
FOVEAL_MODULE_EXPORT const model::Module foveal_module{FOVEAL_GPU, DeviceKind::hip, kFamily,
                                                       launch};

#include "hip/decomposed.hip"
#include "hip/kernels.hip"
