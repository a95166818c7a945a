// The HIP runtime as the routes use it. It is loaded at the first use, so a build with this back
// end also runs where ROCm is absent.
#pragma once

#include <hip/hip_runtime_api.h>

#include "shader/backend.hpp"

namespace foveal::hip {

using shader::Gpu;
using shader::Grid;

/// Empty without ROCm.
std::span<const Gpu> gpus();
/// Throws if there is no such device, or the build has no kernels for it.
const Gpu& gpu(Device device);

/// Why `gpus` is empty.
std::string absence();

/// What to load for a library of ROCm: the copy that PyTorch has loaded, whose streams and memory
/// it knows, else ROCM_PATH's, the loader's or /opt/rocm's. An installed package's run path leads
/// the loader to pip's ROCm.
std::string locate(const std::string& library);

/// Throws if the runtime or the function is missing.
void* runtime_symbol(const char* name);
/// The header renames some functions by macros, which have to be expanded first.
#define FOVEAL_HIP_NAME(function) #function
#define FOVEAL_HIP_AS(Type, function)                                                   \
  ([] {                                                                                 \
    static void* const symbol = foveal::hip::runtime_symbol(FOVEAL_HIP_NAME(function)); \
    return reinterpret_cast<Type>(symbol);                                              \
  }())
/// A function of the runtime, without linking that.
#define FOVEAL_HIP(function) FOVEAL_HIP_AS(decltype(&(function)), function)

/// Throws unless `status` is success. `action` completes "HIP could not ...".
void check(hipError_t status, const char* action);

inline hipStream_t stream_of(const Context& context) {
  return static_cast<hipStream_t>(context.stream);
}

/// The stream's device is current.
inline bool is_capturing(const Context& context) {
  hipStreamCaptureStatus status{};
  check(FOVEAL_HIP(hipStreamIsCapturing)(stream_of(context), &status), "query a stream");
  return status != hipStreamCaptureStatusNone;
}

/// Lets this thread allocate and free while any stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { swap_mode(); }
  ~RelaxedCapture() { swap_mode(); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  void swap_mode() { std::ignore = FOVEAL_HIP(hipThreadExchangeStreamCaptureMode)(&mode_); }

  hipStreamCaptureMode mode_ = hipStreamCaptureModeRelaxed;
};

/// Makes a device current on this thread, and restores the caller's afterwards.
class DeviceScope {
 public:
  explicit DeviceScope(Device device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int previous_ = -1;
};

/// Queues a kernel of the device's code object, and copies its one argument.
void launch_by_address(const std::string& kernel, const void* argument, Grid grid, Device device,
                       const Context& context);

template <class Argument>
void launch(const std::string& kernel, const Argument& argument, Grid grid, Device device,
            const Context& context) {
  launch_by_address(kernel, &argument, grid, device, context);
}

}  // namespace foveal::hip
