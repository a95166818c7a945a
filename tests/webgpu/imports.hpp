// Replaces a function of the C library for the WebGPU library's shared object, and for no other.
#pragma once

#include <string_view>

namespace foveal::verify {

/// Returns whether the object imports it.
bool redirect_import(std::string_view name, void* replacement);

}  // namespace foveal::verify
