#include "hip/runtime.hpp"

#include <fmt/ranges.h>
#include <hip/hip_version.h>

#include <map>
#include <mutex>

#include "core/fail.hpp"
#include "hip/backend.hpp"
#include "platform/environment.hpp"
#include "platform/shared_library.hpp"

// Each line of the file is FOVEAL_CODE_OBJECT(architecture, "its path").
#define FOVEAL_CODE_OBJECT(architecture, path)                                         \
  asm(".pushsection .rodata\n.balign 4096\nfoveal_" #architecture ":\n.incbin \"" path \
      "\"\n.popsection");                                                              \
  extern "C" __attribute__((visibility("hidden"))) const char foveal_##architecture[];
#include "code_objects.inc"
#undef FOVEAL_CODE_OBJECT

namespace foveal::hip {
namespace {

const std::map<std::string, const void*>& code_objects() {
  static const std::map<std::string, const void*> all{
#define FOVEAL_CODE_OBJECT(architecture, path) {#architecture, foveal_##architecture},
#include "code_objects.inc"
  };
  return all;
}

const platform::SharedLibrary& library() {
  static const platform::SharedLibrary runtime(
      locate(fmt::format("libamdhip64.so.{}", HIP_VERSION_MAJOR)));
  return runtime;
}

hipDeviceProp_t properties_of(int index) {
  hipDeviceProp_t properties{};
  check(FOVEAL_HIP(hipGetDeviceProperties)(&properties, index), "describe a device");
  return properties;
}

/// Without the features that follow it, as in gfx942:xnack-.
std::string architecture_of(const hipDeviceProp_t& properties) {
  const std::string_view whole = properties.gcnArchName;
  return std::string(whole.substr(0, whole.find(':')));
}

Gpu describe(int index) {
  const hipDeviceProp_t properties = properties_of(index);
  const std::string architecture = architecture_of(properties);
  Gpu found{properties.name,
            architecture.starts_with("gfx11")   ? shader::kRdna3
            : architecture.starts_with("gfx12") ? shader::kRdna4
                                                : shader::kCdna3,
            properties.multiProcessorCount,
            {}};
  if (!code_objects().contains(architecture)) {
    std::vector<std::string> built;
    for (const auto& [name, code] : code_objects()) built.push_back(name);
    found.refusal = fmt::format("the GPU is {}, and this build has kernels for {}", architecture,
                                fmt::join(built, ", "));
  }
  return found;
}

/// The device is current.
hipFunction_t function_of(const std::string& kernel, int device) {
  static std::mutex mutex;
  static std::map<int, hipModule_t> modules;
  static std::map<std::pair<int, std::string>, hipFunction_t> functions;
  const std::scoped_lock lock(mutex);
  hipFunction_t& function = functions[{device, kernel}];
  if (function != nullptr) return function;
  hipModule_t& module = modules[device];
  if (module == nullptr) {
    const void* code = code_objects().at(architecture_of(properties_of(device)));
    check(FOVEAL_HIP(hipModuleLoadData)(&module, code), "load the kernels");
  }
  check(FOVEAL_HIP(hipModuleGetFunction)(&function, module, kernel.c_str()), "find a kernel");
  return function;
}

}  // namespace

std::string locate(const std::string& library) {
  if (platform::SharedLibrary::is_loaded(library)) return library;
  const std::string root = platform::variable("ROCM_PATH");
  if (root.empty() && !platform::SharedLibrary(library).failure()) return library;
  const std::string file = fmt::format("{}/lib/{}", root.empty() ? "/opt/rocm" : root, library);
  std::error_code unreadable;
  return std::filesystem::exists(file, unreadable) ? file : library;
}

std::string absence() {
  if (library().failure()) {
    return fmt::format("ROCm {} cannot be loaded ({}); ROCM_PATH names its folder",
                       HIP_VERSION_MAJOR, *library().failure());
  }
  int count = 0;
  const hipError_t status = FOVEAL_HIP(hipGetDeviceCount)(&count);
  return fmt::format("HIP finds no GPU ({})", FOVEAL_HIP(hipGetErrorString)(status));
}

void* runtime_symbol(const char* name) {
  void* symbol = library().find(name);
  if (symbol == nullptr) {
    fail(ErrorKind::device, "there is no libamdhip64.so.{} with {}", HIP_VERSION_MAJOR, name);
  }
  return symbol;
}

void check(hipError_t status, const char* action) {
  if (status == hipSuccess) return;
  // Clear HIP's last error, or the caller's framework would report it as its own.
  std::ignore = FOVEAL_HIP(hipGetLastError)();
  fail(status == hipErrorOutOfMemory ? ErrorKind::out_of_memory : ErrorKind::device,
       "HIP could not {}: {}", action, FOVEAL_HIP(hipGetErrorString)(status));
}

std::span<const Gpu> gpus() {
  static const std::vector<Gpu> all = [] {
    int count = 0;
    if (library().failure() || FOVEAL_HIP(hipGetDeviceCount)(&count) != hipSuccess) count = 0;
    std::vector<Gpu> found(count);
    for (int index = 0; index < count; ++index) found[index] = describe(index);
    return found;
  }();
  return all;
}

const Gpu& gpu(Device device) { return static_cast<const shader::Backend&>(backend()).gpu(device); }

DeviceScope::DeviceScope(Device device) {
  gpu(device);
  int current = 0;
  check(FOVEAL_HIP(hipGetDevice)(&current), "find the current device");
  if (current == device.index) return;
  check(FOVEAL_HIP(hipSetDevice)(device.index), "select the device");
  previous_ = current;
}

DeviceScope::~DeviceScope() {
  if (previous_ >= 0) std::ignore = FOVEAL_HIP(hipSetDevice)(previous_);
}

void launch_by_address(const std::string& kernel, const void* argument, Grid grid, Device device,
                       const Context& context) {
  const DeviceScope scope(device);
  void* arguments = const_cast<void*>(argument);
  check(FOVEAL_HIP(hipModuleLaunchKernel)(function_of(kernel, device.index), grid.groups, 1, 1,
                                          grid.threads, 1, 1, grid.shared_bytes, stream_of(context),
                                          &arguments, nullptr),
        "launch a kernel");
}

}  // namespace foveal::hip
