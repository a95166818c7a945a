// Device memory, ordered on a stream.
#pragma once

#include "hip/runtime.hpp"

namespace foveal::hip {

/// As `Backend`'s.
std::byte* allocate_memory(size_t bytes, Device device, const Context& context);
void release_memory(std::byte* memory, Device device, const Context& context);

}  // namespace foveal::hip
