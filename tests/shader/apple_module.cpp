// The Metal kernels on the model.
#include "shader/apple.hpp"

#define kernel FOVEAL_MODULE_EXPORT
#include "metal/kernels.metal"
#undef kernel
#undef thread

namespace {

namespace model = foveal::model;

model::Counts launch(void* kernel, const void* arguments, kernels::Features features,
                     const model::Launch& launch) {
  kOptions = features.options;
  kHeadSize = features.d;
  kValueSize = features.dv;
  kQueryReading = static_cast<uint>(features.q_reading);
  kKeyReading = static_cast<uint>(features.k_reading);
  kValueReading = static_cast<uint>(features.v_reading);
  return model::run(launch, [=] {
    const model::Current& now = model::current;
    reinterpret_cast<void (*)(const void*, void*, uint, uint, uint, uint)>(kernel)(
        arguments, now.shared, now.group, now.threads, now.thread / 32, now.lane);
  });
}

}  // namespace

FOVEAL_MODULE_EXPORT const model::Module foveal_module{"an Apple GPU", foveal::DeviceKind::metal,
                                                       foveal::shader::kApple, launch};
