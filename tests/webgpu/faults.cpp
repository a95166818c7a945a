// Dawn finds Vulkan through `dlsym`, so a stand-in for that can wrap every function of a device.
#include "webgpu/faults.hpp"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <optional>
#include <utility>

#include "webgpu/imports.hpp"
#include "webgpu/native/adapters.hpp"

namespace foveal::verify {
namespace {

struct Function {
  std::string_view name;
  /// Vulkan lets each of them run out of memory.
  bool may_be_lost = false;
};

constexpr auto kFunctions = std::to_array<Function>({
    {"vkQueueSubmit", true},
    {"vkGetFenceStatus", true},
    {"vkAllocateCommandBuffers"},
    {"vkAllocateDescriptorSets"},
    {"vkAllocateMemory"},
    {"vkBeginCommandBuffer"},
    {"vkBindBufferMemory"},
    {"vkCreateBuffer"},
    {"vkCreateCommandPool"},
    {"vkCreateComputePipelines"},
    {"vkCreateDescriptorPool"},
    {"vkCreateDescriptorSetLayout"},
    {"vkCreateFence"},
    {"vkCreatePipelineLayout"},
    {"vkCreateQueryPool"},
    {"vkCreateShaderModule"},
    {"vkEndCommandBuffer"},
    {"vkMapMemory"},
});

struct Plan {
  VulkanError error;
  int spared;
  std::string function;
  std::string struck;
};

std::optional<Plan> plan;

bool fails(const Function& function) {
  if (!plan) return false;
  const bool is_loss = plan->error == VulkanError::lost;
  if (is_loss && !function.may_be_lost) return false;
  if (!plan->struck.empty()) return is_loss;
  if (!plan->function.empty() && plan->function != function.name) return false;
  if (plan->spared-- > 0) return false;
  plan->struck = function.name;
  return true;
}

/// All of these functions take at most six integers or pointers, which go in registers.
using Word = std::uint64_t;
using Call = int (*)(Word, Word, Word, Word, Word, Word);
using Lookup = void* (*)(void* owner, const char* name);

std::array<Call, kFunctions.size()> real_calls;
Lookup real_instance_lookup = nullptr;
Lookup real_device_lookup = nullptr;

template <size_t kIndex>
int fallible_call(Word a, Word b, Word c, Word d, Word e, Word f) {
  if (!fails(kFunctions[kIndex])) return real_calls[kIndex](a, b, c, d, e, f);
  return static_cast<int>(plan->error);
}

template <class Pointer>
void* wrap(void* found, Pointer& real, Pointer wrapper) {
  if (found == nullptr) return nullptr;
  real = reinterpret_cast<Pointer>(found);
  return reinterpret_cast<void*>(wrapper);
}

void* device_lookup(void* device, const char* name) {
  constexpr auto kWrappers = []<size_t... kIndex>(std::index_sequence<kIndex...> /*all*/) {
    return std::array{fallible_call<kIndex>...};
  }
  (std::make_index_sequence<kFunctions.size()>());
  void* found = real_device_lookup(device, name);
  for (size_t n = 0; n < kFunctions.size(); ++n) {
    if (kFunctions[n].name == name) return wrap(found, real_calls[n], kWrappers[n]);
  }
  return found;
}

void* instance_lookup(void* instance, const char* name) {
  void* found = real_instance_lookup(instance, name);
  if (std::string_view(name) != "vkGetDeviceProcAddr") return found;
  return wrap(found, real_device_lookup, device_lookup);
}

void* library_lookup(void* library, const char* name) {
  void* found = dlsym(library, name);
  if (std::string_view(name) != "vkGetInstanceProcAddr") return found;
  return wrap(found, real_instance_lookup, instance_lookup);
}

}  // namespace

webgpu::OwnedAdapter fallible_adapter() {
  static const bool is_redirected =
      redirect_import("dlsym", reinterpret_cast<void*>(library_lookup));
  if (!is_redirected) return nullptr;
  static auto* const instance = webgpu::implementation().create_instance();
  return webgpu::usable_adapters(instance).at(0);
}

Fault::Fault(VulkanError error, int spared, const std::string& function) {
  plan = {error, spared, function, ""};
  // Dawn logs each failure.
  testing::internal::CaptureStderr();
}

Fault::~Fault() {
  testing::internal::GetCapturedStderr();
  plan.reset();
}

std::string Fault::struck() { return plan->struck; }

}  // namespace foveal::verify
