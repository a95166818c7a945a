// Arrays on a WebGPU device, and a caller's own device and buffers.
// docs/backends/webgpu.md has the rules.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <memory>
#include <string_view>

#include "foveal/tensor.hpp"

// webgpu.h's `WGPUDevice` and `WGPUBuffer` point to these.
struct WGPUDeviceImpl;
struct WGPUBufferImpl;
struct WGPUStringView;

namespace foveal::webgpu {

/// Names the shared library of Dawn or wgpu-native, for a process that has linked neither. It
/// counts until the back end is first used, and `FOVEAL_WEBGPU_LIBRARY` comes before it.
FOVEAL_API void use_library(const std::filesystem::path& path);

/// The type of `wgpuGetProcAddress`.
using GetProcAddress = auto(*)(WGPUStringView name) -> void (*)();

/// The same for a Dawn whose symbols are hidden, as in a static link. The later of the two counts.
FOVEAL_API void use_dawn(GetProcAddress get);

/// "Dawn" or "wgpu-native". It loads the library, and throws if there is none.
FOVEAL_API std::string_view library_name();

/// Makes the caller's device one of Foveal's, for the rest of the process. Calls go by the
/// features and limits that it was created with, and submit their work to its queue.
FOVEAL_API Device adopt(WGPUDeviceImpl* device);

/// A buffer with an address for `Tensor::data`. The address is only a name, and offsets may be
/// added to it. The buffer may go as soon as the calls that use it have returned.
class FOVEAL_API Buffer {
 public:
  /// Uninitialized memory.
  explicit Buffer(std::size_t bytes, Device device = {DeviceKind::webgpu, 0});
  /// A reference to the caller's buffer, which needs the usages Storage, CopySrc and CopyDst.
  Buffer(WGPUBufferImpl* buffer, Device device);

  [[nodiscard]] std::byte* data() const { return memory_.get(); }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] Device device() const { return device_; }

  /// Both come after the work of earlier calls. `read` waits for it.
  void write(const void* from, std::size_t bytes, std::size_t offset = 0) const;
  void read(void* to, std::size_t bytes, std::size_t offset = 0) const;

 private:
  std::shared_ptr<std::byte> memory_;
  std::size_t size_ = 0;
  Device device_;
};

/// Runs `calls`, waits for their kernels and returns how long those took by the device's own
/// timestamps. Other threads' calls on the device wait meanwhile.
FOVEAL_API double kernel_seconds(Device device, const std::function<void()>& calls);

}  // namespace foveal::webgpu
