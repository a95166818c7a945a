// The only code that needs Apple's frameworks.
#include "metal/driver.hpp"

#define METALCPP_SYMBOL_VISIBILITY_HIDDEN
#define MTL_PRIVATE_IMPLEMENTATION
#define NS_PRIVATE_IMPLEMENTATION
#include <Metal/Metal.hpp>

#include "core/fail.hpp"

namespace foveal::metal::driver {
namespace {

/// kernels.metal with its includes written out.
constexpr const char* kSource =
#include "metal_source.inc"
    ;

/// Metal does not say how many cores a GPU has. Too many only splits a decode step's keys further.
constexpr int kProcessors = 32;

MTL::Device* device = nullptr;
MTL::CommandQueue* queue = nullptr;

auto autorelease_pool() { return NS::TransferPtr(NS::AutoreleasePool::alloc()->init()); }
NS::String* text(const char* utf8) { return NS::String::string(utf8, NS::UTF8StringEncoding); }
MTL::Buffer* as_buffer(Handle buffer) { return static_cast<MTL::Buffer*>(buffer); }

Object own(NS::Object* object) {
  return {object, [](NS::Object* done) { done->release(); }};
}

/// `action` completes "Metal could not ...".
void check(bool succeeded, NS::Error* error, std::string_view action) {
  if (succeeded) return;
  fail(ErrorKind::device, "Metal could not {}: {}", action,
       error != nullptr ? error->localizedDescription()->utf8String() : "it gave no reason");
}

MTL::Library* compile() {
  const auto options = NS::TransferPtr(MTL::CompileOptions::alloc()->init());
  options->setLanguageVersion(MTL::LanguageVersion3_1);
  options->setFastMathEnabled(false);
  NS::Error* error = nullptr;
  MTL::Library* library = device->newLibrary(text(kSource), options.get(), &error);
  check(library != nullptr, error, "compile the kernels");
  return library;
}

}  // namespace

int system_version() {
  const auto pool = autorelease_pool();
  return static_cast<int>(NS::ProcessInfo::processInfo()->operatingSystemVersion().majorVersion);
}

std::vector<shader::Gpu> find_gpus() {
  const auto pool = autorelease_pool();
  const auto all = NS::TransferPtr(MTL::CopyAllDevices());
  // The list can be empty where there still is a default device.
  device =
      all->count() > 0 ? all->object<MTL::Device>(0)->retain() : MTL::CreateSystemDefaultDevice();
  if (device == nullptr) return {};
  queue = device->newCommandQueue();
  Refusal refusal;
  if (!device->supportsFamily(MTL::GPUFamilyApple7)) refusal = "it needs an Apple M1 or later";
  return {{device->name()->utf8String(), shader::kApple, kProcessors, refusal}};
}

Object new_buffer(size_t bytes) {
  if (bytes > device->maxBufferLength()) return nullptr;
  return own(device->newBuffer(bytes, MTL::ResourceStorageModeShared));
}

std::byte* contents(Handle buffer) {
  if (as_buffer(buffer)->storageMode() != MTL::StorageModeShared) return nullptr;
  return static_cast<std::byte*>(as_buffer(buffer)->contents());
}

Extent extent(Handle buffer) {
  return {as_buffer(buffer)->gpuAddress(), as_buffer(buffer)->length()};
}

bool tracks_hazards(Handle buffer) {
  return as_buffer(buffer)->hazardTrackingMode() != MTL::HazardTrackingModeUntracked;
}

Object new_pipeline(const std::string& kernel, const Constants& constants) {
  const auto pool = autorelease_pool();
  static MTL::Library* const library = compile();
  const auto values = NS::TransferPtr(MTL::FunctionConstantValues::alloc()->init());
  values->setConstantValues(constants.data(), MTL::DataTypeUInt, NS::Range(0, constants.size()));
  NS::Error* error = nullptr;
  const auto function =
      NS::TransferPtr(library->newFunction(text(kernel.c_str()), values.get(), &error));
  check(bool(function), error, "specialize " + kernel);
  Object pipeline = own(device->newComputePipelineState(function.get(), &error));
  check(bool(pipeline), error, "build " + kernel);
  return pipeline;
}

void encode(const Encoding& work, Handle command_buffer) {
  const auto pool = autorelease_pool();
  auto* commands = command_buffer != nullptr ? static_cast<MTL::CommandBuffer*>(command_buffer)
                                             : queue->commandBuffer();
  MTL::ComputeCommandEncoder* encoder = commands->computeCommandEncoder();
  encoder->setComputePipelineState(static_cast<MTL::ComputePipelineState*>(work.pipeline));
  for (const auto& [buffer, is_written] : work.buffers) {
    encoder->useResource(as_buffer(buffer),
                         MTL::ResourceUsageRead | (is_written ? MTL::ResourceUsageWrite : 0));
  }
  encoder->setBytes(work.arguments.data(), work.arguments.size(), 0);
  encoder->setThreadgroupMemoryLength(work.grid.shared_bytes, 0);
  encoder->dispatchThreadgroups(MTL::Size(work.grid.groups, 1, 1),
                                MTL::Size(work.grid.threads, 1, 1));
  encoder->endEncoding();
  if (command_buffer != nullptr) return;
  commands->commit();
  commands->waitUntilCompleted();
  check(commands->status() == MTL::CommandBufferStatusCompleted, commands->error(), "run a kernel");
}

void keep_until_completed(const Object& buffer, Handle command_buffer) {
  const MTL::HandlerFunction keep = [buffer](MTL::CommandBuffer*) {};
  static_cast<MTL::CommandBuffer*>(command_buffer)->addCompletedHandler(keep);
}

Object queue_of(Handle command_buffer) {
  return own(static_cast<MTL::CommandBuffer*>(command_buffer)->commandQueue()->retain());
}

void await_committed(Handle callers_queue) {
  const auto pool = autorelease_pool();
  MTL::CommandBuffer* last = static_cast<MTL::CommandQueue*>(callers_queue)->commandBuffer();
  last->commit();
  last->waitUntilCompleted();
}

}  // namespace foveal::metal::driver
