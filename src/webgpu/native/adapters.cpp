#include "webgpu/native/adapters.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/fail.hpp"
#include "platform/environment.hpp"
#include "webgpu/native/device.hpp"
#include "webgpu/native/errors.hpp"

namespace foveal::webgpu {
namespace {

constexpr auto kTimestamps = WGPUFeatureName_TimestampQuery;
constexpr auto kF16 = WGPUFeatureName_ShaderF16;

/// Whether FOVEAL_WEBGPU, a list of words, has this one.
bool is_asked(std::string_view wanted) {
  constexpr std::array<std::string_view, 5> kWords{"software", "default-limits", "no-subgroups",
                                                   "no-matrices", "f16"};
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

/// Dawn also has adapters without all of WebGPU's features, and one that computes nothing.
bool has_primary_backend(const OwnedAdapter& adapter) {
  WGPUAdapterInfo info{};
  wgpu().AdapterGetInfo(adapter.get(), &info);
  wgpu().AdapterInfoFreeMembers(info);
  return info.backendType == WGPUBackendType_Vulkan || info.backendType == WGPUBackendType_Metal ||
         info.backendType == WGPUBackendType_D3D12;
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

/// Adds what the features allow. `has` says whether the device has one, or will have it.
template <class Has>
Facts with_features(Facts facts, WGPUAdapter adapter, Has has) {
  facts.has_subgroups = has(implementation().subgroups());
  facts.has_timestamps = has(kTimestamps);
  if (adapter != nullptr && facts.has_subgroups && has(kSubgroupMatrices)) {
    implementation().add_matrices(adapter, facts);
  }
  if (!has(kF16)) facts.f16_matrices = {};
  return facts;
}

Adapter described(const OwnedAdapter& adapter) {
  Facts facts = identity_of(adapter.get());
  WGPULimits limits = WGPU_LIMITS_INIT;
  if (!is_asked("default-limits")) {
    wgpu().AdapterGetLimits(adapter.get(), &limits);
    facts = with_limits(facts, limits);
  }
  const bool wants_subgroups = !is_asked("no-subgroups");
  facts = with_features(facts, adapter.get(), [&](WGPUFeatureName feature) {
    if (feature == kSubgroupMatrices) return !is_asked("no-matrices");
    if (feature == implementation().subgroups() && !wants_subgroups) return false;
    return wgpu().AdapterHasFeature(adapter.get(), feature) != 0;
  });
  std::vector features{kTimestamps};
  if (facts.has_subgroups) features.push_back(implementation().subgroups());
  if (facts.f16_matrices || facts.f32_matrices) features.push_back(kSubgroupMatrices);
  // No other kernel needs f16, but a caller's device may have it.
  if (facts.f16_matrices || is_asked("f16")) features.push_back(kF16);
  return {facts, [=] { return driver_for(request_device(adapter.get(), features, limits)); }};
}

}  // namespace

WGPUInstance own_instance() {
  static auto* const instance = implementation().create_instance();
  return instance;
}

std::vector<OwnedAdapter> usable_adapters(WGPUInstance instance) {
  std::vector<OwnedAdapter> adapters = implementation().adapters(instance);
  std::erase_if(adapters, std::not_fn(has_primary_backend));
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
  Answer answer;
  const auto note = [](WGPURequestDeviceStatus /*status*/, WGPUDevice device,
                       WGPUStringView message, void* to, void* /*unused*/) {
    *static_cast<Answer*>(to) = {device, text_of(message)};
  };
  implementation().request_device(
      adapter, descriptor, {nullptr, WGPUCallbackMode_AllowSpontaneous, note, &answer, nullptr});
  if (answer.first == nullptr) fail_with(answer.second, "create a device");
  return own(answer.first, wgpu().DeviceRelease);
}

Adapter adapter_of(WGPUDevice device) {
  WGPULimits limits{};
  wgpu().DeviceGetLimits(device, &limits);
  if (limits.maxStorageBuffersPerShaderStage < kBindings) {
    bad_value("device has {} storage buffers a stage, expected at least WebGPU's default of {}",
              limits.maxStorageBuffersPerShaderStage, int{kBindings});
  }
  OwnedAdapter adapter = implementation().adapter_of(device);
  if (!adapter) {
    // With only one adapter there is no doubt.
    if (const auto adapters = usable_adapters(); adapters.size() == 1) adapter = adapters[0];
  }
  const Facts facts = with_features(
      with_limits(adapter ? identity_of(adapter.get()) : Facts{.name = "adopted"}, limits),
      adapter.get(), [&](auto feature) { return wgpu().DeviceHasFeature(device, feature) != 0; });
  wgpu().DeviceAddRef(device);
  return {facts, [kept = own(device, wgpu().DeviceRelease)] { return driver_for(kept); }};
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
