#pragma once

#include "webgpu/native/implementation.hpp"

namespace foveal::webgpu {

/// The instance of Foveal's own devices.
WGPUInstance own_instance();

/// The adapters that Foveal may use, the fastest kind first.
std::vector<OwnedAdapter> usable_adapters(WGPUInstance instance = own_instance());

/// A device with those of the features that the adapter has.
std::shared_ptr<WGPUDeviceImpl> request_device(WGPUAdapter adapter,
                                               std::vector<WGPUFeatureName> features,
                                               const WGPULimits& limits);

/// A caller's device, as an adapter that opens to it.
Adapter adapter_of(WGPUDevice device);

}  // namespace foveal::webgpu
