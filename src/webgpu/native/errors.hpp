// WebGPU's errors as exceptions. wgpu-native aborts on a submission that is invalid or that goes
// to a lost device, so both are looked for first.
#pragma once

#include <functional>

#include "webgpu/native/api.hpp"

namespace foveal::webgpu {

/// Runs `work`, and throws if WebGPU found fault with it. `doing` completes "could not".
void checked(WGPUDevice device, std::string_view doing, const std::function<void()>& work);

void expect_alive(WGPUDevice device);

}  // namespace foveal::webgpu
