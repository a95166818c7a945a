#pragma once

#include <deque>

#include "conformance/suite.hpp"
#include "foveal/webgpu.hpp"
#include "webgpu/gpu.hpp"
#include "webgpu/native/adapters.hpp"

namespace foveal::verify {

inline constexpr WGPUBufferUsage kArrayUsage =
    WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst;

/// What is wrong with the results of a sample, if anything.
inline std::string fault_on(Device device, const Sample& sample, const std::string& route) {
  const Placement placed(sample.memory, device);
  Call call = placed(sample.call);
  call.route = route;
  attention(call);
  return Judge(sample.call)(placed.collect(sample.call)).failure;
}

inline std::string fault_on(Device device, const Case& c, const std::string& route = "") {
  return fault_on(device, Sample(c), route);
}

/// Tests on devices of their own, made as a caller would make them.
class WebGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (backend_for(DeviceKind::webgpu).device_names().empty()) GTEST_SKIP() << "no adapter";
  }

  static WGPUFeatureName subgroups() { return webgpu::implementation().subgroups(); }
  static std::vector<WGPUFeatureName> for_matrices() {
    return {subgroups(), WGPUFeatureName_ShaderF16, webgpu::kSubgroupMatrices};
  }

  /// Limits that are left undefined are WebGPU's defaults.
  Device open(const std::vector<WGPUFeatureName>& features = {},
              const WGPULimits& limits = WGPU_LIMITS_INIT) {
    handle_ = webgpu::request_device(webgpu::usable_adapters().at(0).get(), features, limits);
    return webgpu::adopt(handle_.get());
  }

  /// The newest device once more, with other facts.
  Device adopt_as(const std::function<void(webgpu::Facts&)>& change) {
    static std::deque<webgpu::Adapter> adapters;
    webgpu::Adapter& adapter = adapters.emplace_back(webgpu::adapter_of(handle_.get()));
    change(adapter.facts);
    return webgpu::add_gpu(&adapter, [&] { return adapter; });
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

/// Tests under Dawn whose kernels go through `edit` on their way to the compiler.
class WebGpuEdited : public WebGpu {
 protected:
  void SetUp() override {
    WebGpu::SetUp();
    if (IsSkipped()) return;
    if (webgpu::library_name() != "Dawn") GTEST_SKIP() << "needs Dawn";
    original = std::exchange(compiler(), compile_edited);
  }
  void TearDown() override {
    if (original != nullptr) compiler() = std::exchange(original, nullptr);
  }

  using Compiler = decltype(webgpu::Api::DeviceCreateShaderModule);

  static inline std::function<std::string(std::string)> edit;
  static inline Compiler original = nullptr;

 private:
  static Compiler& compiler() {
    return const_cast<Compiler&>(webgpu::wgpu().DeviceCreateShaderModule);
  }

  static WGPUShaderModule compile_edited(WGPUDevice device,
                                         const WGPUShaderModuleDescriptor* shader) {
    auto text = *reinterpret_cast<const WGPUShaderSourceWGSL*>(shader->nextInChain);
    const std::string source = edit(webgpu::text_of(text.code));
    text.code = webgpu::view_of(source);
    const WGPUShaderModuleDescriptor changed{&text.chain, shader->label};
    return original(device, &changed);
  }
};

}  // namespace foveal::verify
