#pragma once

#include <functional>
#include <memory>

#include "core/backend.hpp"

namespace foveal {

/// Memory from a back end, released in stream order.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

/// `context` must outlive the buffer.
Buffer allocate(const Backend& backend, size_t bytes, Device device, const Context& context);

/// A call's scratch memory: the context's workspace, else from its allocator, else from the back
/// end and kept in `owned`. `bytes` includes `kWorkspaceAlignment` for aligning the result.
std::byte* take_workspace(const Backend& backend, size_t bytes, Device device,
                          const Context& context, Buffer& owned);

}  // namespace foveal
