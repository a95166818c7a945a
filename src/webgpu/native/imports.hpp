// Replaces a function of the C library for wgpu-native's shared object, and for no other.
#pragma once

#include <string_view>

namespace foveal::webgpu {

/// Returns whether it could, which takes 64-bit Linux.
bool redirect_import(std::string_view name, void* replacement);

/// The C library's `abort`, even where wgpu-native and Foveal are linked into one object.
[[noreturn]] void original_abort();

}  // namespace foveal::webgpu
