#include "core/buffer.hpp"

#include "core/fail.hpp"

namespace foveal {

Buffer allocate(const Backend& backend, size_t bytes, Device device, const Context& context) {
  return {backend.allocate(bytes, device, context),
          [&backend, device, &context](std::byte* at) { backend.release(at, device, context); }};
}

std::byte* take_workspace(const Backend& backend, size_t bytes, Device device,
                          const Context& context, Buffer& owned) {
  if (bytes == 0) return nullptr;
  std::byte* memory = context.workspace.data();
  if (memory != nullptr && context.workspace.size() < bytes) {
    bad_value("workspace has {} bytes, expected at least {}", context.workspace.size(), bytes);
  }
  if (memory == nullptr) {
    if (!context.allocate) owned = allocate(backend, bytes, device, context);
    memory = context.allocate ? static_cast<std::byte*>(context.allocate(bytes)) : owned.get();
  }
  if (memory == nullptr) {
    fail(ErrorKind::out_of_memory, "the allocator gave no workspace of {} bytes", bytes);
  }
  return memory + -reinterpret_cast<std::uintptr_t>(memory) % kWorkspaceAlignment;
}

}  // namespace foveal
