#include "cuda/runtime/runtime.hpp"

#include <algorithm>
#include <array>

#include "core/fail.hpp"
#include "cuda/runtime/versions.hpp"

namespace foveal::cuda {
namespace {

constexpr int kDefaultSharedBytes = 48 * 1024;
/// Measured with a large copy on an H100.
constexpr double kShareOfPeakMemoryRate = 0.91;
/// For integrated GPUs, whose driver may give no memory clock.
constexpr double kLeastMemoryRate = 50e9;

Gpu describe(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describe a device");
  int memory_khz = 0;
  check(cudaDeviceGetAttribute(&memory_khz, cudaDevAttrMemoryClockRate, index), "read a clock");
  const double peak_rate = 2e3 * memory_khz * properties.memoryBusWidth / 8;
  return {properties.name,
          properties.major * 10 + properties.minor,
          properties.multiProcessorCount,
          static_cast<int>(properties.sharedMemPerBlockOptin),
          properties.l2CacheSize,
          std::max(kShareOfPeakMemoryRate * peak_rate, kLeastMemoryRate),
          properties.memoryPoolsSupported != 0};
}

}  // namespace

const std::vector<Gpu>& gpus() {
  static const std::vector<Gpu> all = [] {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess) count = 0;
    std::vector<Gpu> found(count);
    for (int index = 0; index < count; ++index) found[index] = describe(index);
    return found;
  }();
  return all;
}

Refusal absent(Device device) {
  if (device.index >= 0 && device.index < std::ssize(gpus())) return std::nullopt;
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return fmt::format("there is no {}", name(device));
  int driver = 0;
  cudaDriverGetVersion(&driver);
  const bool is_too_old =
      status == cudaErrorInsufficientDriver && driver / 1000 < CUDART_VERSION / 1000;
  return fmt::format(
      "there is no usable CUDA device: {}",
      is_too_old ? driver_shortfall(driver, CUDART_VERSION) : cudaGetErrorString(status));
}

const Gpu& gpu(Device device) {
  if (const Refusal reason = absent(device)) fail(ErrorKind::device, "{}", *reason);
  return gpus()[device.index];
}

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail(status == cudaErrorMemoryAllocation ? ErrorKind::out_of_memory : ErrorKind::device,
       "CUDA could not {}: {}", action, cudaGetErrorString(status));
}

void* driver_symbol(const char* name) {
  constexpr int kInterfaceVersion = 12000;
  void* symbol = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &symbol, kInterfaceVersion, cudaEnableDefault),
        "reach its driver");
  if (symbol == nullptr) fail(ErrorKind::device, "the CUDA driver is too old to have {}", name);
  return symbol;
}

DeviceScope::DeviceScope(Device device) {
  gpu(device);
  static const auto current_context = FOVEAL_DRIVER(cuCtxGetCurrent);
  static const auto current_device = FOVEAL_DRIVER(cuCtxGetDevice);
  CUcontext context = nullptr;
  CUdevice current = -1;
  if (current_context(&context) == CUDA_SUCCESS && context != nullptr) current_device(&current);
  if (current == device.index) return;
  check(cudaSetDevice(device.index), "select the device");
  previous_ = context;
  has_switched_ = true;
}

DeviceScope::~DeviceScope() {
  static const auto set_context = FOVEAL_DRIVER(cuCtxSetCurrent);
  if (has_switched_) set_context(previous_);
}

int64_t capture_id(const Context& context) {
  cudaStreamCaptureStatus status{};
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(stream_of(context), &status, &id), "query a stream");
  return status == cudaStreamCaptureStatusActive ? static_cast<int64_t>(id) : -1;
}

void launch(const void* kernel, const void* argument, Grid grid, Device device,
            const Context& context) {
  if (grid.shared_bytes > kDefaultSharedBytes) {
    // Always the maximum, so that threads launching with different sizes cannot undo each other.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               gpu(device).shared_bytes),
          "reserve shared memory");
  }
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  // Only a GPU's own machine code is sure to hold the wait; another GPU may run older PTX.
  const int architecture = family_of(gpu(device).architecture);
  if ((FOVEAL_WITH_SM90 && architecture == 90) || (FOVEAL_WITH_SM100 && architecture == 100)) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 0) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{
      dim3(grid.blocks),  dim3(grid.threads), static_cast<size_t>(grid.shared_bytes),
      stream_of(context), attributes.data(),  count};
  void* arguments = const_cast<void*>(argument);
  check(cudaLaunchKernelExC(&config, kernel, &arguments), "launch a kernel");
}

}  // namespace foveal::cuda
