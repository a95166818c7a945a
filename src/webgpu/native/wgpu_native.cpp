// wgpu-native. What it needs of wgpu.h is declared here, so that any standard webgpu.h serves the
// build. Its callbacks come before a call returns or when the device is polled, and its futures
// mean nothing.
#include "core/fail.hpp"
#include "webgpu/native/errors.hpp"
#include "webgpu/native/implementation.hpp"

namespace foveal::webgpu {
namespace {

/// Enumerations and structures change between its releases.
constexpr unsigned kRelease = 29;

struct InstanceExtras {
  WGPUChainedStruct chain{nullptr, static_cast<WGPUSType>(0x00030004)};
  /// Vulkan, Metal and Direct3D 12.
  WGPUFlags backends = 0b1101;
  /// Room for its other members, whose zeros are their defaults.
  std::array<std::uint64_t, 32> others{};
};

class WgpuNative final : public Implementation {
 public:
  explicit WgpuNative(const Finder& find)
      : list_adapters_(find("wgpuInstanceEnumerateAdapters")),
        compile_trusted_(find("wgpuDeviceCreateShaderModuleTrusted")),
        poll_(find("wgpuDevicePoll")),
        nanoseconds_per_tick_(find("wgpuQueueGetTimestampPeriod")) {}

  [[nodiscard]] std::string_view name() const override { return "wgpu-native"; }

  [[nodiscard]] WGPUInstance create_instance() const override {
    InstanceExtras extras;
    WGPUInstanceDescriptor descriptor{};
    descriptor.nextInChain = &extras.chain;
    return wgpu().CreateInstance(&descriptor);
  }

  [[nodiscard]] std::vector<OwnedAdapter> adapters(WGPUInstance instance) const override {
    std::vector<WGPUAdapter> listed(list_adapters_(instance, nullptr, nullptr));
    if (!listed.empty()) list_adapters_(instance, nullptr, listed.data());
    std::vector<OwnedAdapter> owned(listed.size());
    for (size_t n = 0; n < listed.size(); ++n) owned[n] = own(listed[n], wgpu().AdapterRelease);
    return owned;
  }

  [[nodiscard]] OwnedAdapter adapter_of(WGPUDevice /*device*/) const override { return nullptr; }

  [[nodiscard]] WGPUFeatureName subgroups() const override {
    return static_cast<WGPUFeatureName>(0x00030021);
  }

  /// It lists matrices of its own, but refuses to create a device with them.
  void add_matrices(WGPUAdapter /*adapter*/, Facts& /*facts*/) const override {}

  void request_device(WGPUAdapter adapter, WGPUDeviceDescriptor descriptor,
                      WGPURequestDeviceCallbackInfo callback) const override {
    wgpu().AdapterRequestDevice(adapter, &descriptor, callback);
  }

  /// It refuses the line that enables subgroups.
  [[nodiscard]] WGPUShaderModule compile(WGPUDevice device, std::string_view label,
                                         const std::string& source,
                                         bool /*uses_subgroups*/) const override {
    WGPUShaderSourceWGSL text{{nullptr, WGPUSType_ShaderSourceWGSL}, view_of(source)};
    const WGPUShaderModuleDescriptor shader{&text.chain, view_of(label)};
    // The kernels clamp their own indices, and added checks would keep loops from unrolling.
    constexpr WGPUFlags kNoChecks = 0;
    return compile_trusted_(device, &shader, kNoChecks);
  }

  void pop_error_scope(WGPUDevice device, WGPUPopErrorScopeCallbackInfo callback) const override {
    wgpu().DevicePopErrorScope(device, callback);
  }

  void poll(WGPUDevice device, WGPUFuture /*future*/, bool waits) const override {
    poll_(device, waits ? 1 : 0, nullptr);
  }

  [[nodiscard]] double seconds_per_tick(WGPUQueue queue) const override {
    return 1e-9 * nanoseconds_per_tick_(queue);
  }

  /// The lost callback belongs to the device's creator. But asked for a buffer without a usage, a
  /// lost device names its loss, or else is silent.
  [[nodiscard]] bool is_lost(WGPUDevice device) const override {
    const Complaint complaint = complaint_about(device, WGPUErrorFilter_Validation, [&] {
      const WGPUBufferDescriptor useless{};
      wgpu().BufferRelease(wgpu().DeviceCreateBuffer(device, &useless));
    });
    return !complaint || mentions(complaint, "device is lost");
  }

  /// A write beyond the end is refused for the buffer's state before it is refused for its place.
  void probe(WGPUQueue queue, WGPUBuffer buffer) const override {
    const std::uint32_t word = 0;
    wgpu().QueueWriteBuffer(queue, buffer, wgpu().BufferGetSize(buffer), &word, sizeof word);
  }

 private:
  size_t (*list_adapters_)(WGPUInstance, const void* options, WGPUAdapter*);
  WGPUShaderModule (*compile_trusted_)(WGPUDevice, const WGPUShaderModuleDescriptor*, WGPUFlags);
  WGPUBool (*poll_)(WGPUDevice, WGPUBool waits, const void* submission);
  float (*nanoseconds_per_tick_)(WGPUQueue);
};

}  // namespace

std::unique_ptr<Implementation> wgpu_native(const Finder& find) {
  std::uint32_t (*const version)() = find("wgpuGetVersion");
  // A build from source has no version.
  if (const unsigned release = version() >> 24; release != kRelease && release != 0) {
    fail(ErrorKind::unsupported, "wgpu-native is release {}, expected {}", release, kRelease);
  }
  return std::make_unique<WgpuNative>(find);
}

}  // namespace foveal::webgpu
