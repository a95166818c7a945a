// The only code that needs Apple's frameworks.
#include "metal/backend.hpp"

#define METALCPP_SYMBOL_VISIBILITY_HIDDEN
#define MTL_PRIVATE_IMPLEMENTATION
#define NS_PRIVATE_IMPLEMENTATION
#include <Metal/Metal.hpp>
#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

#include "core/fail.hpp"
#include "foveal/metal.h"
#include "simt/backend.hpp"

namespace foveal::metal {
namespace {

/// kernels.metal with its includes written out.
constexpr const char* kSource =
#include "metal_source.inc"
    ;

/// Metal does not say how many cores a GPU has. Too many only splits a decode step's keys further.
constexpr int kProcessors = 32;

using Constants = std::array<uint32_t, sizeof(shader::Features) / 4>;

NS::SharedPtr<NS::AutoreleasePool> autorelease_pool() {
  return NS::TransferPtr(NS::AutoreleasePool::alloc()->init());
}

NS::String* text(const char* utf8) { return NS::String::string(utf8, NS::UTF8StringEncoding); }

/// `action` completes "Metal could not ...".
void check(bool succeeded, NS::Error* error, std::string_view action) {
  if (succeeded) return;
  fail(ErrorKind::device, "Metal could not {}: {}", action,
       error != nullptr ? error->localizedDescription()->utf8String() : "it gave no reason");
}

const foveal_metal_stream* stream_of(const Context& context) {
  return static_cast<const foveal_metal_stream*>(context.stream);
}

/// Unsigned, so an address before the buffer is far past its end.
uint64_t offset_in(MTL::Buffer* buffer, const void* address) {
  return reinterpret_cast<uint64_t>(address) - buffer->gpuAddress();
}

class MetalBackend final : public simt::Backend {
 public:
  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::metal; }
  [[nodiscard]] std::span<const Route> routes() const override { return routes_; }

  [[nodiscard]] std::span<const simt::Gpu> gpus() const override {
    std::call_once(is_open_, [this] {
      const auto pool = autorelease_pool();
      const auto all = NS::TransferPtr(MTL::CopyAllDevices());
      if (all->count() == 0) return;
      device_ = NS::RetainPtr(all->object<MTL::Device>(0));
      queue_ = NS::TransferPtr(device_->newCommandQueue());
      gpus_.push_back({device_->name()->utf8String(), simt::kApple, kProcessors, {}});
      if (!device_->supportsFamily(MTL::GPUFamilyApple7)) {
        gpus_[0].refusal = "it needs the GPU of an Apple M1 or later";
      }
    });
    return gpus_;
  }

  [[nodiscard]] std::byte* allocate(size_t bytes, Device device, const Context&) const override {
    std::ignore = gpu(device);
    const auto buffer = NS::TransferPtr(
        bytes > device_->maxBufferLength()
            ? nullptr
            : device_->newBuffer(std::max<size_t>(bytes, 1), MTL::ResourceStorageModeShared));
    if (!buffer) fail(ErrorKind::out_of_memory, "Metal could not allocate {} bytes", bytes);
    auto* address = reinterpret_cast<std::byte*>(buffer->gpuAddress());
    const std::scoped_lock lock(mutex_);
    return buffers_.emplace(address, buffer).first->first;
  }

  void release(std::byte* memory, Device, const Context& context) const noexcept override {
    const std::scoped_lock lock(mutex_);
    const auto entry = buffers_.extract(memory);
    const foveal_metal_stream* stream = stream_of(context);
    if (stream == nullptr || stream->command_buffer == nullptr) return;
    // A command buffer need not retain what it uses.
    const MTL::HandlerFunction keep = [buffer = entry.mapped()](MTL::CommandBuffer*) {};
    static_cast<MTL::CommandBuffer*>(stream->command_buffer)->addCompletedHandler(keep);
  }

  void copy(void* to, const void* from, size_t bytes, Device,
            const Context& context) const override {
    if (stream_of(context) != nullptr) {
      fail(ErrorKind::unsupported, "a call in the caller's command buffer cannot copy host arrays");
    }
    const auto on_host = [this](const void* address) {
      MTL::Buffer* buffer = buffer_at(address, nullptr);
      if (buffer == nullptr) return const_cast<void*>(address);
      return static_cast<void*>(static_cast<char*>(buffer->contents()) +
                                offset_in(buffer, address));
    };
    std::memcpy(on_host(to), on_host(from), bytes);
  }

  /// The caller has yet to commit the command buffer, so nothing in it can be awaited.
  [[nodiscard]] bool is_capturing(Device, const Context& context) const override {
    return stream_of(context) != nullptr;
  }

  /// Without a stream, each dispatch is a command buffer of its own, and is awaited.
  void dispatch(const simt::Dispatch& d, Device device, const Context& context) const override {
    std::ignore = gpu(device);
    const auto pool = autorelease_pool();
    const foveal_metal_stream* stream = stream_of(context);
    if (stream != nullptr && stream->command_buffer == nullptr) {
      bad_value("the stream's command_buffer is null, expected an MTLCommandBuffer");
    }
    // All that can throw comes before the encoder is open.
    MTL::ComputePipelineState* state = pipeline(d.kernel, std::bit_cast<Constants>(d.features));
    std::map<MTL::Buffer*, MTL::ResourceUsage> usages;
    for (const simt::Use& use : d.uses) {
      usages[tracked_buffer_at(use.address, stream)] |=
          MTL::ResourceUsageRead | (use.writes ? MTL::ResourceUsageWrite : 0);
    }

    auto* commands = stream != nullptr ? static_cast<MTL::CommandBuffer*>(stream->command_buffer)
                                       : queue_->commandBuffer();
    MTL::ComputeCommandEncoder* encoder = commands->computeCommandEncoder();
    encoder->setComputePipelineState(state);
    for (const auto& [buffer, usage] : usages) encoder->useResource(buffer, usage);
    encoder->setBytes(d.arguments.data(), d.arguments.size(), 0);
    encoder->setThreadgroupMemoryLength(d.grid.shared_bytes, 0);
    encoder->dispatchThreadgroups(MTL::Size(d.grid.groups, 1, 1), MTL::Size(d.grid.threads, 1, 1));
    encoder->endEncoding();
    if (stream != nullptr) return;
    commands->commit();
    commands->waitUntilCompleted();
    check(commands->status() == MTL::CommandBufferStatusCompleted, commands->error(),
          "run " + d.kernel);
  }

 private:
  /// Null if neither the stream nor this back end has a buffer there.
  MTL::Buffer* buffer_at(const void* address, const foveal_metal_stream* stream) const {
    const std::scoped_lock lock(mutex_);
    std::vector<MTL::Buffer*> known;
    for (size_t i = 0; stream != nullptr && i < stream->buffer_count; ++i) {
      known.push_back(static_cast<MTL::Buffer*>(stream->buffers[i]));
    }
    for (const auto& [start, buffer] : buffers_) known.push_back(buffer.get());
    const auto found = std::ranges::find_if(
        known, [&](MTL::Buffer* buffer) { return offset_in(buffer, address) < buffer->length(); });
    return found == known.end() ? nullptr : *found;
  }

  MTL::Buffer* tracked_buffer_at(const void* address, const foveal_metal_stream* stream) const {
    MTL::Buffer* buffer = buffer_at(address, stream);
    if (buffer == nullptr) {
      bad_value("a tensor's data is {}, expected a gpuAddress in one of the stream's buffers",
                address);
    }
    if (buffer->hazardTrackingMode() == MTL::HazardTrackingModeUntracked) {
      bad_value("the buffer at {} is untracked, expected one whose hazards Metal tracks", address);
    }
    return buffer;
  }

  MTL::ComputePipelineState* pipeline(const std::string& kernel, const Constants& constants) const {
    const std::scoped_lock lock(mutex_);
    auto& state = pipelines_[{kernel, constants}];
    if (state) return state.get();
    NS::Error* error = nullptr;
    if (!library_) {
      const auto options = NS::TransferPtr(MTL::CompileOptions::alloc()->init());
      options->setLanguageVersion(MTL::LanguageVersion3_1);
      options->setFastMathEnabled(false);
      library_ = NS::TransferPtr(device_->newLibrary(text(kSource), options.get(), &error));
      check(bool(library_), error, "compile the kernels, which need macOS 14");
    }
    const auto values = NS::TransferPtr(MTL::FunctionConstantValues::alloc()->init());
    values->setConstantValues(constants.data(), MTL::DataTypeUInt, NS::Range(0, constants.size()));
    const auto function =
        NS::TransferPtr(library_->newFunction(text(kernel.c_str()), values.get(), &error));
    check(bool(function), error, "specialize " + kernel);
    state = NS::TransferPtr(device_->newComputePipelineState(function.get(), &error));
    check(bool(state), error, "build " + kernel);
    return state.get();
  }

  std::vector<Route> routes_ = simt::fused_routes(DeviceKind::metal);
  mutable std::once_flag is_open_;
  mutable std::vector<simt::Gpu> gpus_;
  mutable NS::SharedPtr<MTL::Device> device_;
  mutable NS::SharedPtr<MTL::CommandQueue> queue_;

  mutable std::mutex mutex_;
  mutable std::map<std::byte*, NS::SharedPtr<MTL::Buffer>> buffers_;
  mutable NS::SharedPtr<MTL::Library> library_;
  mutable std::map<std::pair<std::string, Constants>, NS::SharedPtr<MTL::ComputePipelineState>>
      pipelines_;
};

}  // namespace

const Backend& backend() {
  static const MetalBackend instance;
  return instance;
}

}  // namespace foveal::metal
