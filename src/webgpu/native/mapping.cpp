#include "webgpu/native/mapping.hpp"

#include <cstring>

#include "core/fail.hpp"
#include "webgpu/native/implementation.hpp"

namespace foveal::webgpu {

Mapping::Mapping(WGPUDevice device, Handle buffer, std::uint64_t bytes)
    : device_(device), buffer_(std::move(buffer)), bytes_(bytes) {
  const auto note = [](WGPUMapAsyncStatus result, WGPUStringView /*message*/, void* noted,
                       void* /*unused*/) {
    const std::unique_ptr<Status> status(static_cast<Status*>(noted));
    **status = result;
  };
  future_ = wgpu().BufferMapAsync(
      buffer_of(buffer_), WGPUMapMode_Read, 0, bytes,
      {nullptr, WGPUCallbackMode_AllowSpontaneous, note, new Status(status_), nullptr});
}

bool Mapping::has_ended(bool waits) const {
  const auto is_pending = [&] { return *status_ == WGPUMapAsyncStatus{}; };
  while (is_pending()) {
    implementation().poll(device_, future_, waits);
    if (!waits || implementation().is_lost(device_)) break;
  }
  return !is_pending();
}

Handle Mapping::finish(void* to) const {
  WGPUBuffer buffer = buffer_of(buffer_);
  const void* mapped = *status_ == WGPUMapAsyncStatus_Success
                           ? wgpu().BufferGetConstMappedRange(buffer, 0, bytes_)
                           : nullptr;
  if (mapped == nullptr) fail(ErrorKind::device, "WebGPU mapped no buffer");
  std::memcpy(to, mapped, bytes_);
  wgpu().BufferUnmap(buffer);
  return buffer_;
}

}  // namespace foveal::webgpu
