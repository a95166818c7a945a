#pragma once

#include "conformance/suite.hpp"
#include "foveal/webgpu.hpp"
#include "webgpu/native/adapters.hpp"

namespace foveal::verify {

inline constexpr WGPUBufferUsage kArrayUsage =
    WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst;

/// What is wrong with the results of a case, if anything.
inline std::string fault_on(Device device, const Case& c, const std::string& route = "") {
  const Sample sample(c);
  const Placement placed(sample.memory, device);
  Call call = placed(sample.call);
  call.route = route;
  attention(call);
  return Judge(sample.call)(placed.collect(sample.call)).failure;
}

/// Tests on devices of their own, made as a caller would make them.
class WebGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (backend_for(DeviceKind::webgpu).device_names().empty()) GTEST_SKIP() << "no adapter";
  }

  /// Limits that are left undefined are WebGPU's defaults.
  Device open(const std::vector<WGPUFeatureName>& features = {},
              const WGPULimits& limits = WGPU_LIMITS_INIT) {
    handle_ = webgpu::request_device(webgpu::usable_adapters().at(0).get(), features, limits);
    return webgpu::adopt(handle_.get());
  }

  [[nodiscard]] std::shared_ptr<WGPUBufferImpl> create_buffer(uint64_t bytes,
                                                              WGPUBufferUsage usage = kArrayUsage,
                                                              bool is_mapped = false) const {
    const WGPUBufferDescriptor descriptor{nullptr, {}, usage, bytes, is_mapped};
    return webgpu::own(webgpu::wgpu().DeviceCreateBuffer(handle_.get(), &descriptor),
                       webgpu::wgpu().BufferRelease);
  }

  /// The newest device.
  std::shared_ptr<WGPUDeviceImpl> handle_;
};

}  // namespace foveal::verify
