#pragma once

#include "webgpu/driver.hpp"
#include "webgpu/native/api.hpp"

namespace foveal::webgpu {

std::unique_ptr<Driver> driver_for(std::shared_ptr<WGPUDeviceImpl> device);

/// A new reference to a caller's buffer. The driver checks its state before each use.
Handle borrowed(WGPUBuffer buffer);

}  // namespace foveal::webgpu
