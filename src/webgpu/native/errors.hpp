// WebGPU's errors as exceptions. An invalid submission would cost the device (see
// driver_thread.hpp), so its faults are looked for first.
#pragma once

#include <functional>

#include "webgpu/native/api.hpp"

namespace foveal::webgpu {

[[noreturn]] void fail_as_lost();

/// Throws what WebGPU has said. `doing` completes "could not".
[[noreturn]] void fail_with(std::string_view complaint, std::string_view doing);

/// Runs `work`, and throws if WebGPU found fault with it.
void checked(WGPUDevice device, std::string_view doing, const std::function<void()>& work);

/// Throws if the buffer is mapped or destroyed.
void expect_usable(WGPUDevice device, WGPUQueue queue, WGPUBuffer buffer);

}  // namespace foveal::webgpu
