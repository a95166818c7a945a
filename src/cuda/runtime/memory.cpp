#include "cuda/runtime/memory.hpp"

#include "core/fail.hpp"
#include "cuda/runtime/runtime.hpp"

namespace foveal::cuda {

std::byte* allocate_memory(size_t bytes, Device device, const Context& context) {
  const DeviceScope scope(device);
  void* memory = nullptr;
  if (gpu(device).has_memory_pools) {
    check(cudaMallocAsync(&memory, bytes, stream_of(context)), "allocate memory");
  } else if (capture_id(context) < 0) {
    check(cudaMalloc(&memory, bytes), "allocate memory");
  } else {
    fail(ErrorKind::unsupported,
         "{} has no memory pools, so a captured call needs a workspace or an allocator in its "
         "context",
         name(device));
  }
  return static_cast<std::byte*>(memory);
}

void release_memory(std::byte* memory, Device device, const Context& context) noexcept {
  try {
    const DeviceScope scope(device);
    if (gpu(device).has_memory_pools) {
      cudaFreeAsync(memory, stream_of(context));
    } else {
      cudaStreamSynchronize(stream_of(context));
      cudaFree(memory);
    }
  } catch (const Error&) {
    // The device is lost, and its memory with it.
  }
}

}  // namespace foveal::cuda
