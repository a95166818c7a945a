#include "shader/hip_runtime.hpp"

#include <elf.h>

#pragma GCC visibility push(default)
#include <hip/hip_runtime_api.h>
#pragma GCC visibility pop

#include <cstdio>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <utility>

#include "shader/gpu.hpp"

namespace foveal::model {

HipLog& hip_log() {
  thread_local HipLog log;
  return log;
}

}  // namespace foveal::model

namespace {

using foveal::model::Gpu;
using foveal::model::hip_log;

hipError_t queued_on(hipStream_t stream) {
  hip_log().devices.insert(hip_log().current_device);
  hip_log().streams.insert(stream);
  return hipSuccess;
}

hipError_t failed(hipError_t error) {
  hip_log().last_error = error;
  return error;
}

template <class T, class Value>
hipError_t answer(T* to, Value value) {
  *to = value;
  return hipSuccess;
}

hipError_t allocated(void** memory, size_t bytes) {
  *memory = Gpu::instance().allocate(bytes);
  return *memory == nullptr ? failed(hipErrorOutOfMemory) : hipSuccess;
}

}  // namespace

/// For a test in Python.
FOVEAL_MODULE_EXPORT int foveal_has_used_only(void* stream) {
  return hip_log().streams == std::set{stream} ? 1 : 0;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
hipError_t hipGetDeviceCount(int* count) { return answer(count, foveal::model::kHipDevices); }
hipError_t hipGetDevice(int* device) { return answer(device, hip_log().current_device); }
hipError_t hipSetDevice(int device) { return answer(&hip_log().current_device, device); }
hipError_t hipRuntimeGetVersion(int* version) { return answer(version, 1); }
hipError_t hipGetLastError() { return hipError_t(std::exchange(hip_log().last_error, 0)); }
const char* hipGetErrorString(hipError_t /*error*/) { return "the model's error"; }
hipError_t hipStreamSynchronize(hipStream_t stream) { return queued_on(stream); }

hipError_t hipStreamIsCapturing(hipStream_t /*stream*/, hipStreamCaptureStatus* status) {
  return answer(status,
                hip_log().is_capturing ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone);
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  const char* gpu =
      device + 1 < foveal::model::kHipDevices ? Gpu::instance().module().gpu : "gfx803";
  std::snprintf(properties->name, sizeof(properties->name), "model of %s", gpu);
  std::snprintf(properties->gcnArchName, sizeof(properties->gcnArchName), "%s:xnack-", gpu);
  return answer(&properties->multiProcessorCount, foveal::model::kProcessors);
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  const bool was_relaxed =
      std::exchange(hip_log().is_relaxed, *mode == hipStreamCaptureModeRelaxed);
  return answer(mode, was_relaxed ? hipStreamCaptureModeRelaxed : hipStreamCaptureModeGlobal);
}

hipError_t hipMalloc(void** memory, size_t bytes) {
  ++hip_log().plain_allocations;
  return hipHostMalloc(memory, bytes, 0);
}

hipError_t hipHostMalloc(void** memory, size_t bytes, unsigned /*flags*/) {
  if (hip_log().is_capturing && !hip_log().is_relaxed)
    return failed(hipErrorStreamCaptureUnsupported);
  return allocated(memory, bytes);
}

hipError_t hipFree(void* memory) {
  Gpu::instance().release(static_cast<std::byte*>(memory));
  return hipDeviceSynchronize();
}

hipError_t hipMallocAsync(void** memory, size_t bytes, hipStream_t /*stream*/) {
  ++hip_log().async_allocations;
  return allocated(memory, bytes);
}

/// A graph keeps its memory for as long as it lives.
hipError_t hipFreeAsync(void* memory, hipStream_t stream) {
  const std::shared_ptr<std::byte> owner(static_cast<std::byte*>(memory),
                                         [](std::byte* at) { Gpu::instance().release(at); });
  if (hip_log().is_capturing) hip_log().graph.emplace_back([owner] {});
  return queued_on(stream);
}

hipError_t hipDeviceSynchronize() {
  return answer(&hip_log().device_waits, hip_log().device_waits + 1);
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned /*flags*/) {
  return answer(event, reinterpret_cast<hipEvent_t>(&hip_log()));
}
hipError_t hipEventDestroy(hipEvent_t /*event*/) { return hipSuccess; }
hipError_t hipEventRecord(hipEvent_t /*event*/, hipStream_t stream) { return queued_on(stream); }

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t /*event*/, unsigned /*flags*/) {
  ++hip_log().event_waits;
  return queued_on(stream);
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind /*kind*/,
                          hipStream_t stream) {
  std::memcpy(to, from, bytes);
  return queued_on(stream);
}

/// Takes only a code object for the modelled GPU, by the number that LLVM gives that.
hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  const std::map<std::string, unsigned> kMachines{
      {"gfx1100", 0x41}, {"gfx1201", 0x4E}, {"gfx90a", 0x3F}, {"gfx942", 0x4C}, {"gfx950", 0x4F}};
  const auto* header = static_cast<const Elf64_Ehdr*>(image);
  if (header->e_machine != EM_AMDGPU || header->e_type != ET_DYN ||
      (header->e_flags & 0xFF) != kMachines.at(Gpu::instance().module().gpu)) {
    return failed(hipErrorNoBinaryForGpu);
  }
  ++hip_log().modules_loaded;
  return answer(module, static_cast<hipModule_t>(const_cast<void*>(image)));
}

/// The code object has to have the kernel's descriptor, although the model's twin of it runs.
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  const std::string_view image(reinterpret_cast<const char*>(module),
                               reinterpret_cast<const Elf64_Ehdr*>(module)->e_shoff);
  if (image.find(std::string(name) + ".kd") == std::string_view::npos)
    return failed(hipErrorNotFound);
  return answer(function, static_cast<hipFunction_t>(Gpu::instance().kernel(name)));
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned groups, unsigned, unsigned,
                                 unsigned threads, unsigned, unsigned, unsigned shared_bytes,
                                 hipStream_t stream, void** arguments, void** /*extra*/) try {
  const auto run = [=](const void* argument) {
    Gpu::instance().launch(function, argument, {},
                           {.groups = static_cast<int>(groups),
                            .threads = static_cast<int>(threads),
                            .shared_bytes = static_cast<int>(shared_bytes),
                            .regions = Gpu::instance().all_regions()});
  };
  ++hip_log().kernels;
  if (hip_log().is_capturing) {
    // The tests capture only the kernels that take this argument.
    hip_log().graph.emplace_back(
        [run, copy = *static_cast<kernels::Attention*>(arguments[0])] { run(&copy); });
  } else {
    run(arguments[0]);
  }
  return queued_on(stream);
} catch (const std::runtime_error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return failed(hipErrorLaunchFailure);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
