// Device memory for calls that bring no workspace.
#pragma once

#include "core/portable.hpp"
#include "foveal/context.hpp"
#include "foveal/tensor.hpp"

namespace foveal::cuda {

/// Both are ordered on the context's stream. On a device without memory pools, such as a slice of a
/// virtual GPU, releasing waits for that stream.
std::byte* allocate_memory(size_t bytes, Device device, const Context& context);
void release_memory(std::byte* memory, Device device, const Context& context) noexcept;

}  // namespace foveal::cuda
