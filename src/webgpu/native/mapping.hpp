#pragma once

#include <atomic>

#include "webgpu/driver.hpp"
#include "webgpu/native/api.hpp"

namespace foveal::webgpu {

/// The start of a buffer on its way to the host.
class Mapping {
 public:
  /// Comes after the work that has been submitted.
  Mapping(WGPUDevice device, Handle buffer, std::uint64_t bytes);

  /// Whether it has succeeded or failed.
  bool has_ended(bool waits) const;
  /// Copies the bytes once it has ended, and gives the buffer back unmapped.
  Handle finish(void* to) const;

 private:
  using Status = std::shared_ptr<std::atomic<WGPUMapAsyncStatus>>;

  WGPUDevice device_;
  Handle buffer_;
  std::uint64_t bytes_;
  /// Zero until the callback has run, which may be after the mapping has been given up.
  Status status_ = std::make_shared<Status::element_type>();
  WGPUFuture future_{};
};

}  // namespace foveal::webgpu
