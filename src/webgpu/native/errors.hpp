// WebGPU's errors as exceptions.
#pragma once

#include <functional>
#include <optional>

#include "webgpu/native/api.hpp"

namespace foveal::webgpu {

/// The message of an error, if there was one.
using Complaint = std::optional<std::string>;

/// The first error of a kind that `work` causes.
Complaint complaint_about(WGPUDevice device, WGPUErrorFilter filter,
                          const std::function<void()>& work);
bool mentions(const Complaint& complaint, std::string_view words);

/// Throws what WebGPU has said. `doing` completes "could not".
[[noreturn]] void fail_with(const std::string& complaint, std::string_view doing);

/// Runs `work`, and throws if WebGPU found fault with it or the device is lost.
void checked(WGPUDevice device, std::string_view doing, const std::function<void()>& work);

/// Throws if the buffer is mapped or destroyed.
void expect_usable(WGPUDevice device, WGPUQueue queue, WGPUBuffer buffer);

}  // namespace foveal::webgpu
