// What webgpu.h leaves to each implementation. dawn.cpp and wgpu_native.cpp answer it.
#pragma once

#include <vector>

#include "webgpu/driver.hpp"
#include "webgpu/native/api.hpp"

namespace foveal::webgpu {

using OwnedAdapter = std::shared_ptr<WGPUAdapterImpl>;

class Implementation {
 public:
  virtual ~Implementation() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;
  [[nodiscard]] virtual WGPUInstance create_instance() const = 0;
  /// Each is good for one device.
  [[nodiscard]] virtual std::vector<OwnedAdapter> adapters(WGPUInstance instance) const = 0;
  /// Null if the implementation cannot tell.
  [[nodiscard]] virtual OwnedAdapter adapter_of(WGPUDevice device) const = 0;

  [[nodiscard]] virtual WGPUFeatureName subgroups() const = 0;
  /// Notes the shapes of the subgroup matrices that a device of the adapter can have.
  virtual void add_matrices(WGPUAdapter adapter, Facts& facts) const = 0;
  /// The callback has run when this returns.
  virtual void request_device(WGPUAdapter adapter, WGPUDeviceDescriptor descriptor,
                              WGPURequestDeviceCallbackInfo callback) const = 0;

  [[nodiscard]] virtual WGPUShaderModule compile(WGPUDevice device, std::string_view label,
                                                 const std::string& source,
                                                 bool uses_subgroups) const = 0;
  /// The callback has run when this returns.
  virtual void pop_error_scope(WGPUDevice device, WGPUPopErrorScopeCallbackInfo callback) const = 0;
  /// Runs the callback of a future of the queue if it is due. A wait also ends with the device.
  virtual void poll(WGPUDevice device, WGPUFuture future, bool waits) const = 0;
  [[nodiscard]] virtual double seconds_per_tick(WGPUQueue queue) const = 0;

  [[nodiscard]] virtual bool is_lost(WGPUDevice device) const = 0;
  /// Makes a validation error that says so if the buffer is mapped or destroyed. It writes nothing.
  virtual void probe(WGPUQueue queue, WGPUBuffer buffer) const = 0;
};

inline constexpr auto kSubgroupMatrices = static_cast<WGPUFeatureName>(0x00050034);

std::unique_ptr<Implementation> dawn(const Finder& find);
std::unique_ptr<Implementation> wgpu_native(const Finder& find);

/// The one that `wgpu` has loaded.
const Implementation& implementation();

}  // namespace foveal::webgpu
