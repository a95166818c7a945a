// The CUDA runtime as the routes use it. It is linked statically and finds the driver at run time.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <string>
#include <vector>

#include "core/backend.hpp"

namespace foveal::cuda {

struct Gpu {
  std::string name;
  int architecture = 0;  ///< 90 for compute capability 9.0.
  int multiprocessors = 0;
  int shared_bytes = 0;  ///< The most that one block can have.
  int l2_bytes = 0;
  double memory_rate = 0;  ///< Bytes per second that a streaming kernel reaches.
  bool has_memory_pools = false;
};

/// Empty without a driver. Creates no context.
const std::vector<Gpu>& gpus();
/// Throws if there is no such device.
const Gpu& gpu(Device device);
/// Why a device is missing, if it is.
Refusal absent(Device device);

/// Throws unless `status` is success. `action` completes "CUDA could not ...".
void check(cudaError_t status, const char* action);

void* driver_symbol(const char* name);
/// A driver function, without linking the driver.
#define FOVEAL_DRIVER(function) reinterpret_cast<decltype(&(function))>(driver_symbol(#function))

/// Makes a device current on this thread, and restores the caller's context afterwards.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  bool has_switched_ = false;
  /// Null on a thread that had no context, whose current device counts as device 0.
  CUcontext previous_ = nullptr;
};

inline cudaStream_t stream_of(const Context& context) {
  return static_cast<cudaStream_t>(context.stream);
}

/// Which graph capture the context's stream is in, or -1.
int64_t capture_id(const Context& context);

struct Grid {
  int blocks = 1;
  int threads = 1;
  int shared_bytes = 0;
  /// The blocks in a cluster, for a kernel that uses one.
  int cluster = 0;
};

/// Queues a kernel that takes one argument. From Hopper on it may start before the stream's
/// previous kernel ends, so it must call `await_previous_kernel()` before it touches global memory.
void launch(const void* kernel, const void* argument, Grid grid, Device device,
            const Context& context);

template <class Argument>
void launch(void (*kernel)(Argument), const Argument& argument, Grid grid, Device device,
            const Context& context) {
  launch(reinterpret_cast<const void*>(kernel), &argument, grid, device, context);
}

}  // namespace foveal::cuda
