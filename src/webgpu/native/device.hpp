#pragma once

#include "webgpu/driver.hpp"
#include "webgpu/native/api.hpp"

namespace foveal::webgpu {

std::unique_ptr<Driver> driver_for(std::shared_ptr<WGPUDeviceImpl> device);

}  // namespace foveal::webgpu
