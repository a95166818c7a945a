#include "webgpu/native/adapters.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <tuple>

#include "core/fail.hpp"
#include "platform/environment.hpp"
#include "webgpu/native/device.hpp"
#include "webgpu/native/driver_thread.hpp"
#include "webgpu/native/errors.hpp"

namespace foveal::webgpu {
namespace {

constexpr auto kTimestamps = WGPUFeatureName_TimestampQuery;
constexpr auto kMatrices = static_cast<WGPUFeatureName>(WGPUNativeFeature_CooperativeMatrix);

/// Whether FOVEAL_WEBGPU, a list of words, has this one.
bool is_asked(std::string_view wanted) {
  constexpr std::array<std::string_view, 5> kWords{"software", "default-limits", "no-subgroups",
                                                   "f16", "matrix-model"};
  const std::string setting = platform::variable("FOVEAL_WEBGPU");
  bool found = false;
  for (std::string_view rest = setting; !rest.empty();) {
    const std::string_view word = rest.substr(0, rest.find_first_of(", "));
    rest.remove_prefix(std::min(word.size() + 1, rest.size()));
    if (!word.empty() && std::ranges::find(kWords, word) == kWords.end()) {
      bad_value("FOVEAL_WEBGPU has '{}', expected some of {}", word, fmt::join(kWords, ", "));
    }
    found = found || word == wanted;
  }
  return found;
}

/// The last release waits for the device, which may be lost.
void release(WGPUDevice device) {
  std::ignore = DriverThread().run([&] { wgpu().DeviceRelease(device); });
}

Facts identity_of(WGPUAdapter adapter) {
  WGPUAdapterInfo info{};
  wgpu().AdapterGetInfo(adapter, &info);
  Facts facts{.name = text_of(info.device)};
  if (info.adapterType == WGPUAdapterType_DiscreteGPU) facts.power = Power::discrete;
  if (info.adapterType == WGPUAdapterType_CPU) facts.power = Power::software;
  wgpu().AdapterInfoFreeMembers(info);
  return facts;
}

Facts with_limits(Facts facts, const WGPULimits& limits) {
  facts.workgroup_bytes = static_cast<int>(limits.maxComputeWorkgroupStorageSize);
  facts.workgroup_threads = static_cast<int>(
      std::min(limits.maxComputeInvocationsPerWorkgroup, limits.maxComputeWorkgroupSizeX));
  facts.workgroups_per_dimension = limits.maxComputeWorkgroupsPerDimension;
  facts.binding_alignment = limits.minStorageBufferOffsetAlignment;
  facts.binding_bytes = limits.maxStorageBufferBindingSize;
  facts.buffer_bytes = limits.maxBufferSize;
  return facts;
}

Adapter described(const std::shared_ptr<WGPUAdapterImpl>& adapter) {
  Facts facts = identity_of(adapter.get());
  WGPULimits limits = WGPU_LIMITS_INIT;
  if (!is_asked("default-limits")) {
    wgpu().AdapterGetLimits(adapter.get(), &limits);
    facts = with_limits(facts, limits);
  }
  facts.has_subgroups =
      !is_asked("no-subgroups") && wgpu().AdapterHasFeature(adapter.get(), kSubgroups) != 0;
  facts.has_timestamps = wgpu().AdapterHasFeature(adapter.get(), kTimestamps) != 0;
  // wgpu-native lists its matrices, but refuses to create a device with them.
  if (is_asked("matrix-model")) facts.matrices = Matrices::model;
  std::vector features{kTimestamps};
  if (facts.has_subgroups) features.push_back(kSubgroups);
  // No kernel needs it, but a caller's device may have it.
  if (is_asked("f16")) features.push_back(WGPUFeatureName_ShaderF16);
  return {facts, [=] { return driver_for(request_device(adapter.get(), features, limits)); }};
}

}  // namespace

WGPUInstance create_instance() {
  WGPUInstanceExtras extras{};
  extras.chain.sType = static_cast<WGPUSType>(WGPUSType_InstanceExtras);
  extras.backends = WGPUInstanceBackend_Primary;
  WGPUInstanceDescriptor descriptor{};
  descriptor.nextInChain = &extras.chain;
  return wgpu().CreateInstance(&descriptor);
}

WGPUInstance own_instance() {
  static auto* const instance = create_instance();
  return instance;
}

std::vector<std::shared_ptr<WGPUAdapterImpl>> usable_adapters(WGPUInstance instance) {
  std::vector<WGPUAdapter> listed(wgpu().InstanceEnumerateAdapters(instance, nullptr, nullptr));
  if (!listed.empty()) wgpu().InstanceEnumerateAdapters(instance, nullptr, listed.data());
  std::vector<std::shared_ptr<WGPUAdapterImpl>> adapters;
  for (WGPUAdapter adapter : listed) adapters.push_back(own(adapter, wgpu().AdapterRelease));
  const auto power = [](const auto& adapter) { return identity_of(adapter.get()).power; };
  // Naming a GPU back end must not move a call to the CPU unasked.
  if (!is_asked("software")) {
    std::erase_if(adapters, [&](const auto& each) { return power(each) == Power::software; });
  }
  std::ranges::stable_sort(adapters, std::greater(), power);
  return adapters;
}

std::shared_ptr<WGPUDeviceImpl> request_device(WGPUAdapter adapter,
                                               std::vector<WGPUFeatureName> features,
                                               const WGPULimits& limits) {
  std::erase_if(features, [&](auto each) { return wgpu().AdapterHasFeature(adapter, each) == 0; });
  WGPUDeviceDescriptor descriptor{};
  descriptor.requiredFeatureCount = features.size();
  descriptor.requiredFeatures = features.data();
  descriptor.requiredLimits = &limits;
  // wgpu-native's own handlers abort. Error scopes see all that these do.
  descriptor.deviceLostCallbackInfo.mode = WGPUCallbackMode_AllowSpontaneous;
  descriptor.deviceLostCallbackInfo.callback = [](auto... /*unused*/) {};
  descriptor.uncapturedErrorCallbackInfo.callback = [](auto... /*unused*/) {};

  using Answer = std::pair<WGPUDevice, std::string>;
  // This first answer is what the caller gets if wgpu-native aborts before its callback.
  Answer answer{nullptr, "the device is lost or out of memory"};
  const auto note = [](WGPURequestDeviceStatus /*status*/, WGPUDevice device,
                       WGPUStringView message, void* to, void* /*unused*/) {
    *static_cast<Answer*>(to) = {device, text_of(message)};
  };
  std::ignore = DriverThread().run([&] {
    wgpu().AdapterRequestDevice(
        adapter, &descriptor, {nullptr, WGPUCallbackMode_AllowSpontaneous, note, &answer, nullptr});
  });
  if (answer.first == nullptr) fail_with(answer.second, "create a device");
  return own(answer.first, release);
}

Adapter adapter_of(WGPUDevice device) {
  WGPULimits limits{};
  wgpu().DeviceGetLimits(device, &limits);
  if (limits.maxStorageBuffersPerShaderStage < kBindings) {
    bad_value("device has {} storage buffers a stage, expected at least WebGPU's default of {}",
              limits.maxStorageBuffersPerShaderStage, int{kBindings});
  }
  // wgpu-native cannot say which adapter a device came from. With only one there is no doubt.
  const auto adapters = usable_adapters();
  Facts facts = adapters.size() == 1 ? identity_of(adapters[0].get()) : Facts{.name = "adopted"};
  facts = with_limits(facts, limits);
  facts.has_subgroups = wgpu().DeviceHasFeature(device, kSubgroups) != 0;
  facts.has_timestamps = wgpu().DeviceHasFeature(device, kTimestamps) != 0;
  if (facts.has_subgroups && wgpu().DeviceHasFeature(device, kMatrices) != 0) {
    facts.matrices = Matrices::native;
  }
  wgpu().DeviceAddRef(device);
  return {facts, [kept = own(device, release)] { return driver_for(kept); }};
}

Adapters find_adapters() {
  Adapters adapters{{},
                    "no GPU with Vulkan, Metal or Direct3D 12 was found (FOVEAL_WEBGPU=software "
                    "allows a software adapter)"};
  try {
    for (const auto& adapter : usable_adapters()) adapters.found.push_back(described(adapter));
  } catch (const Error& error) {
    return {{}, error.what()};
  }
  return adapters;
}

}  // namespace foveal::webgpu
