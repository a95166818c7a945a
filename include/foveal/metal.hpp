// Calling Foveal on Metal buffers without a command buffer. metal.h has the way with one.
#pragma once

#include <cstddef>
#include <memory>

#include "foveal/export.h"

namespace foveal::metal {

/// The start of an MTLBuffer as a tensor's `data`, for as long as the result lives. The caller
/// keeps the buffer alive that long. A call on it waits for its own work, and for no other queue's.
FOVEAL_API std::shared_ptr<std::byte> borrow(void* buffer);

}  // namespace foveal::metal
