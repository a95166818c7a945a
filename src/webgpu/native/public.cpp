// foveal/webgpu.hpp.
#include "core/fail.hpp"
#include "foveal/webgpu.hpp"
#include "webgpu/gpu.hpp"
#include "webgpu/native/adapters.hpp"
#include "webgpu/native/device.hpp"

namespace foveal::webgpu {
namespace {

std::shared_ptr<std::byte> until_released(std::byte* memory, Device device) {
  return {memory, [device](std::byte* at) { Session(device)->memory.release(at); }};
}

void expect_inside(size_t bytes, size_t offset, size_t size) {
  if (offset <= size && bytes <= size - offset) return;
  bad_value("{} bytes at offset {} are asked of a buffer, expected them within its {}", bytes,
            offset, size);
}

}  // namespace

void use_library(const std::filesystem::path& path) { suggest_library(path); }

void use_dawn(GetProcAddress get) {
  if (get == nullptr) bad_value("get is null, expected Dawn's wgpuGetProcAddress");
  suggest_dawn(get);
}

std::string_view library_name() { return implementation().name(); }

Device adopt(WGPUDevice device) {
  if (device == nullptr) bad_value("device is null, expected a WGPUDevice");
  return add_gpu(device, [&] { return adapter_of(device); });
}

Buffer::Buffer(size_t bytes, Device device) : size_(bytes), device_(device) {
  std::byte* memory = Session(device)->memory.allocate(bytes);
  memory_ = until_released(memory, device);
}

Buffer::Buffer(WGPUBuffer buffer, Device device) : device_(device) {
  constexpr WGPUBufferUsage kUsage =
      WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst;
  if (buffer == nullptr) bad_value("buffer is null, expected a WGPUBuffer");
  if ((wgpu().BufferGetUsage(buffer) & kUsage) != kUsage) {
    bad_value("buffer has usage {:#x}, expected Storage, CopySrc and CopyDst",
              wgpu().BufferGetUsage(buffer));
  }
  size_ = wgpu().BufferGetSize(buffer);
  if (size_ % 4 != 0) bad_value("buffer has {} bytes, expected a multiple of 4", size_);
  std::byte* memory = Session(device)->memory.borrow(borrowed(buffer), size_);
  memory_ = until_released(memory, device);
}

void Buffer::write(const void* from, size_t bytes, size_t offset) const {
  expect_inside(bytes, offset, size_);
  Session(device_)->memory.write(data() + offset, from, bytes);
}

void Buffer::read(void* to, size_t bytes, size_t offset) const {
  expect_inside(bytes, offset, size_);
  Session(device_)->memory.read(to, data() + offset, bytes);
}

double kernel_seconds(Device device, const std::function<void()>& calls) {
  return Session(device)->driver->time(calls);
}

}  // namespace foveal::webgpu
