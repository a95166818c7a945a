// Dawn. Its extensions are declared here, so that any standard webgpu.h serves the build.
#include <algorithm>
#include <bit>
#include <chrono>
#include <span>
#include <thread>

#include "core/fail.hpp"
#include "webgpu/native/implementation.hpp"

namespace foveal::webgpu {
namespace {

using Names = std::span<const char* const>;

struct Toggles {
  Toggles(Names on, Names off)
      : enabled_count(on.size()),
        enabled(on.data()),
        disabled_count(off.size()),
        disabled(off.data()) {}

  WGPUChainedStruct chain{nullptr, static_cast<WGPUSType>(0x0005000A)};
  size_t enabled_count;
  const char* const* enabled;
  size_t disabled_count;
  const char* const* disabled;
};

/// Subgroup matrices are experimental, and on NVIDIA's GPUs so is the f16 that they multiply.
constexpr std::array kForMatrices{"allow_unsafe_apis", "vulkan_enable_f16_on_nvidia"};
/// The kernels clamp their own indices, and read no workgroup memory that they have not written.
constexpr std::array kWithoutChecks{"disable_robustness", "disable_workgroup_init"};
constexpr std::array kUnwanted{"timestamp_quantization", "enable_spirv_validation"};

struct MatrixConfig {
  enum Type : std::uint32_t { f32 = 1, f16 = 2 };

  Type factors;
  Type sums;
  MatrixShape shape;
  std::uint32_t fewest_lanes;
  std::uint32_t most_lanes;
};

struct MatrixConfigs {
  WGPUChainedStruct chain{nullptr, static_cast<WGPUSType>(0x0005003B)};
  size_t count = 0;
  const MatrixConfig* configs = nullptr;
};

bool has_come(WGPUInstance instance, WGPUFuture future) {
  WGPUFutureWaitInfo awaited{future, 0};
  return wgpu().InstanceWaitAny(instance, 1, &awaited, 0) != WGPUWaitStatus_TimedOut;
}

/// A caller's instance need not allow waits with a timeout, so this asks again and again.
void wait_until(const std::function<bool()>& is_done) {
  const auto eager_until = std::chrono::steady_clock::now() + std::chrono::microseconds(500);
  while (!is_done()) {
    if (std::chrono::steady_clock::now() < eager_until) continue;
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

void await(WGPUInstance instance, WGPUFuture future) {
  wait_until([&] { return has_come(instance, future); });
}

class Dawn final : public Implementation {
 public:
  explicit Dawn(const Finder& find)
      : tick_(find("wgpuDeviceTick")),
        adapter_of_(find("wgpuDeviceGetAdapter")),
        instance_of_(find("wgpuAdapterGetInstance")),
        free_configs_(find("wgpuAdapterPropertiesSubgroupMatrixConfigsFreeMembers")) {}

  [[nodiscard]] std::string_view name() const override { return "Dawn"; }

  [[nodiscard]] WGPUInstance create_instance() const override {
    Toggles toggles(kForMatrices, {});
    WGPUInstanceDescriptor descriptor{};
    descriptor.nextInChain = &toggles.chain;
    return wgpu().CreateInstance(&descriptor);
  }

  /// webgpu.h lists no adapters. It gives the fastest, and the one that saves power.
  [[nodiscard]] std::vector<OwnedAdapter> adapters(WGPUInstance instance) const override {
    std::vector<OwnedAdapter> found;
    for (const auto power : {WGPUPowerPreference_HighPerformance, WGPUPowerPreference_LowPower}) {
      const OwnedAdapter adapter = request_adapter(instance, power);
      if (adapter && (found.empty() || model_of(adapter) != model_of(found[0]))) {
        found.push_back(adapter);
      }
    }
    return found;
  }

  [[nodiscard]] OwnedAdapter adapter_of(WGPUDevice device) const override {
    return own(adapter_of_(device), wgpu().AdapterRelease);
  }

  [[nodiscard]] WGPUFeatureName subgroups() const override { return WGPUFeatureName_Subgroups; }

  void add_matrices(WGPUAdapter adapter, Facts& facts) const override {
    if (wgpu().AdapterHasFeature(adapter, kSubgroupMatrices) == 0) return;
    MatrixConfigs offered;
    WGPUAdapterInfo info{};
    info.nextInChain = &offered.chain;
    if (wgpu().AdapterGetInfo(adapter, &info) != WGPUStatus_Success) return;
    facts.subgroup_size = static_cast<int>(info.subgroupMaxSize);
    for (const MatrixConfig& config : std::span(offered.configs, offered.count)) {
      // An older Dawn's list has no counts of lanes, and its WGSL lacks the kernels' loads.
      if (config.fewest_lanes < 4 || !std::has_single_bit(config.most_lanes)) break;
      if (config.sums != MatrixConfig::f32) continue;
      if (config.factors == MatrixConfig::f16) facts.f16_matrices.consider(config.shape);
      if (config.factors == MatrixConfig::f32) facts.f32_matrices.consider(config.shape);
    }
    free_configs_(offered);
    wgpu().AdapterInfoFreeMembers(info);
  }

  void request_device(WGPUAdapter adapter, WGPUDeviceDescriptor descriptor,
                      WGPURequestDeviceCallbackInfo callback) const override {
    Toggles toggles(kWithoutChecks, kUnwanted);
    descriptor.nextInChain = &toggles.chain;
    await(instance_of(adapter).get(), wgpu().AdapterRequestDevice(adapter, &descriptor, callback));
  }

  [[nodiscard]] WGPUShaderModule compile(WGPUDevice device, std::string_view label,
                                         const std::string& source,
                                         bool uses_subgroups) const override {
    const std::string code = (uses_subgroups ? "enable subgroups;\n" : "") + source;
    WGPUShaderSourceWGSL text{{nullptr, WGPUSType_ShaderSourceWGSL}, view_of(code)};
    const WGPUShaderModuleDescriptor shader{&text.chain, view_of(label)};
    return wgpu().DeviceCreateShaderModule(device, &shader);
  }

  void pop_error_scope(WGPUDevice device, WGPUPopErrorScopeCallbackInfo callback) const override {
    await(instance_of(device).get(), wgpu().DevicePopErrorScope(device, callback));
  }

  void poll(WGPUDevice device, WGPUFuture future, bool waits) const override {
    const auto instance = instance_of(device);
    wait_until([&] {
      if (has_come(instance.get(), future)) return true;
      // A device that is lost meanwhile finds that out in a tick, and leaves the future pending.
      tick_(device);
      return !waits || is_lost(device);
    });
  }

  [[nodiscard]] double seconds_per_tick(WGPUQueue /*queue*/) const override { return 1e-9; }

  [[nodiscard]] bool is_lost(WGPUDevice device) const override {
    return has_come(instance_of(device).get(), wgpu().DeviceGetLostFuture(device));
  }

  void probe(WGPUQueue queue, WGPUBuffer buffer) const override {
    const char nothing = 0;
    wgpu().QueueWriteBuffer(queue, buffer, 0, &nothing, 0);
  }

 private:
  static OwnedAdapter request_adapter(WGPUInstance instance, WGPUPowerPreference power) {
    Toggles toggles(kForMatrices, {});
    WGPURequestAdapterOptions options{};
    options.nextInChain = &toggles.chain;
    options.powerPreference = power;
    const auto note = [](WGPURequestAdapterStatus /*status*/, WGPUAdapter adapter,
                         WGPUStringView /*message*/, void* to,
                         void* /*unused*/) { *static_cast<WGPUAdapter*>(to) = adapter; };
    WGPUAdapter adapter = nullptr;
    const WGPURequestAdapterCallbackInfo callback{nullptr, WGPUCallbackMode_WaitAnyOnly, note,
                                                  static_cast<void*>(&adapter), nullptr};
    await(instance, wgpu().InstanceRequestAdapter(instance, &options, callback));
    return adapter == nullptr ? nullptr : own(adapter, wgpu().AdapterRelease);
  }

  static std::pair<std::uint32_t, std::uint32_t> model_of(const OwnedAdapter& adapter) {
    WGPUAdapterInfo info{};
    wgpu().AdapterGetInfo(adapter.get(), &info);
    wgpu().AdapterInfoFreeMembers(info);
    return {info.vendorID, info.deviceID};
  }

  std::shared_ptr<WGPUInstanceImpl> instance_of(WGPUAdapter adapter) const {
    return own(instance_of_(adapter), wgpu().InstanceRelease);
  }

  std::shared_ptr<WGPUInstanceImpl> instance_of(WGPUDevice device) const {
    return instance_of(adapter_of(device).get());
  }

  void (*tick_)(WGPUDevice);
  WGPUAdapter (*adapter_of_)(WGPUDevice);
  WGPUInstance (*instance_of_)(WGPUAdapter);
  void (*free_configs_)(MatrixConfigs);
};

}  // namespace

std::unique_ptr<Implementation> dawn(const Finder& find) { return std::make_unique<Dawn>(find); }

}  // namespace foveal::webgpu
