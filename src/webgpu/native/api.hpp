// The standard functions of webgpu.h, found at run time so that Foveal loads without them.
#pragma once

#include <webgpu.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "foveal/webgpu.hpp"
#include "platform/shared_library.hpp"

// clang-format off
#define FOVEAL_WEBGPU_FUNCTIONS(X)                                                               \
  X(AdapterGetInfo) X(AdapterGetLimits) X(AdapterHasFeature) X(AdapterInfoFreeMembers)           \
  X(AdapterRelease) X(AdapterRequestDevice) X(BindGroupLayoutRelease) X(BindGroupRelease)        \
  X(BufferAddRef) X(BufferDestroy) X(BufferGetConstMappedRange) X(BufferGetSize)                 \
  X(BufferGetUsage) X(BufferMapAsync) X(BufferRelease) X(BufferUnmap) X(CommandBufferRelease)    \
  X(CommandEncoderBeginComputePass) X(CommandEncoderCopyBufferToBuffer) X(CommandEncoderFinish)  \
  X(CommandEncoderRelease) X(CommandEncoderResolveQuerySet)                                      \
  X(ComputePassEncoderDispatchWorkgroups) X(ComputePassEncoderEnd) X(ComputePassEncoderRelease)  \
  X(ComputePassEncoderSetBindGroup) X(ComputePassEncoderSetPipeline) X(ComputePipelineRelease)   \
  X(CreateInstance) X(DeviceAddRef) X(DeviceCreateBindGroup) X(DeviceCreateBindGroupLayout)      \
  X(DeviceCreateBuffer) X(DeviceCreateCommandEncoder) X(DeviceCreateComputePipeline)             \
  X(DeviceCreatePipelineLayout) X(DeviceCreateQuerySet) X(DeviceDestroy) X(DeviceGetLimits)      \
  X(DeviceGetQueue) X(DeviceHasFeature) X(DevicePopErrorScope) X(DevicePushErrorScope)           \
  X(DeviceRelease) X(PipelineLayoutRelease) X(QuerySetRelease) X(QueueRelease) X(QueueSubmit)    \
  X(QueueWriteBuffer) X(ShaderModuleRelease) X(CommandEncoderClearBuffer)                        \
  X(DeviceCreateShaderModule) X(DeviceGetLostFuture) X(InstanceRelease) X(InstanceWaitAny)       \
  X(InstanceRequestAdapter) X(QueueOnSubmittedWorkDone)
// clang-format on

namespace foveal::webgpu {

struct Api {
#define FOVEAL_DECLARE(name) decltype(&wgpu##name) name = nullptr;
  FOVEAL_WEBGPU_FUNCTIONS(FOVEAL_DECLARE)
#undef FOVEAL_DECLARE
};

/// A function of the library by its name. It throws if there is none.
using Finder = std::function<platform::SharedLibrary::Symbol(const char*)>;

/// Loads the library on its first call. Throws if it is absent or of another release.
const Api& wgpu();

void suggest_library(const std::filesystem::path& path);
void suggest_dawn(GetProcAddress get);

template <class Object>
std::shared_ptr<Object> own(Object* object, void (*release)(Object*)) {
  return {object, release};
}

inline WGPUBuffer buffer_of(const std::shared_ptr<void>& handle) {
  return static_cast<WGPUBuffer>(handle.get());
}

inline WGPUStringView view_of(std::string_view text) { return {text.data(), text.size()}; }

inline std::string text_of(WGPUStringView view) {
  if (view.data == nullptr) return {};
  return view.length == WGPU_STRLEN ? view.data : std::string(view.data, view.length);
}

}  // namespace foveal::webgpu
