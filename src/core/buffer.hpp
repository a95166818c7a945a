#pragma once

#include <functional>
#include <memory>

#include "core/backend.hpp"

namespace foveal {

/// Memory from a back end, released in stream order.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

/// `context` must outlive the buffer.
inline Buffer allocate(const Backend& backend, size_t bytes, Device device,
                       const Context& context) {
  return {backend.allocate(bytes, device, context),
          [&backend, device, &context](std::byte* at) { backend.release(at, device, context); }};
}

}  // namespace foveal
