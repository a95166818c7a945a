// What the module's parts share.
#pragma once

#include <emscripten/val.h>

#include <optional>

#include "foveal/error.hpp"
#include "foveal/tensor.hpp"
#include "webgpu/driver.hpp"

namespace foveal::web {

using emscripten::val;

inline constexpr Device kDevice{DeviceKind::webgpu, 0};

/// The object of driver.js.
val driver();

/// A handle that leaves the `GPUBuffer` to its owner.
webgpu::Handle borrowed(const val& buffer);
/// As `{buffer, offset, size}`.
val to_javascript(const webgpu::Stretch& stretch);

[[noreturn]] void throw_to_javascript(const Error& error);

/// Returns `work()`. What that throws becomes one of JavaScript's errors.
template <class Work>
auto guarded(const Work& work) {
  std::optional<Error> thrown;
  try {
    return work();
  } catch (const Error& error) {
    thrown = error;
  }
  throw_to_javascript(*thrown);
}

}  // namespace foveal::web
