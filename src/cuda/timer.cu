#include "core/buffer.hpp"
#include "cuda/backend.hpp"
#include "cuda/runtime/runtime.hpp"
#include "cuda/timer.hpp"

namespace foveal::cuda {
namespace {

/// Reads, because writes would leave the timed work to flush them.
__global__ void evict_kernel(const int4* words, int count) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    asm volatile("{ .reg .b32 a, b, c, d; ld.volatile.global.v4.b32 {a, b, c, d}, [%0]; }"
                 :
                 : "l"(words + i));
  }
}

std::shared_ptr<CUevent_st> new_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "create an event");
  return {event, cudaEventDestroy};
}

}  // namespace

/// The eviction also keeps the device busy while the host queues the work, which is then timed
/// without its launch.
Timer timer(Device device, const Context& context, Operands operands) {
  constexpr int kThreads = 512;
  constexpr size_t kFewestEvictingBytes = size_t{192} << 20;
  const DeviceScope scope(device);
  const size_t bytes = std::max(size_t{3} * gpu(device).l2_bytes, kFewestEvictingBytes);
  std::shared_ptr<std::byte> filler;
  if (operands == Operands::evicted) filler = allocate(backend(), bytes, device, context);
  const auto stream = static_cast<cudaStream_t>(context.stream);
  return [=, start = new_event(), stop = new_event()](const std::function<void()>& work) {
    const DeviceScope timed_scope(device);
    if (filler) {
      evict_kernel<<<4 * gpu(device).multiprocessors, kThreads, 0, stream>>>(
          reinterpret_cast<const int4*>(filler.get()), static_cast<int>(bytes / sizeof(int4)));
    }
    check(cudaEventRecord(start.get(), stream), "record an event");
    work();
    check(cudaEventRecord(stop.get(), stream), "record an event");
    check(cudaEventSynchronize(stop.get()), "finish the timed work");
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "read a time");
    return milliseconds * 1e-3;
  };
}

}  // namespace foveal::cuda
