#pragma once

#include "webgpu/driver.hpp"
#include "webgpu/native/api.hpp"

namespace foveal::webgpu {

inline constexpr auto kSubgroups = static_cast<WGPUFeatureName>(WGPUNativeFeature_Subgroup);

WGPUInstance create_instance();
/// The one of Foveal's own devices.
WGPUInstance own_instance();

/// The adapters that Foveal may use, the fastest kind first.
std::vector<std::shared_ptr<WGPUAdapterImpl>> usable_adapters(
    WGPUInstance instance = own_instance());

/// A device with those of the features that the adapter has.
std::shared_ptr<WGPUDeviceImpl> request_device(WGPUAdapter adapter,
                                               std::vector<WGPUFeatureName> features,
                                               const WGPULimits& limits);

/// A caller's device, as an adapter that opens to it.
Adapter adapter_of(WGPUDevice device);

}  // namespace foveal::webgpu
