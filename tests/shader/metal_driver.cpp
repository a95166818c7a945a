#include "shader/metal_driver.hpp"

#include <atomic>
#include <bit>
#include <utility>

#include "core/fail.hpp"
#include "platform/environment.hpp"
#include "shader/gpu.hpp"

namespace foveal {
namespace {

using model::Gpu;
using model::MetalBuffer;

struct Pipeline {
  std::string kernel;
  kernels::Features features;
};

std::atomic<int> pipeline_count = 0;

const MetalBuffer& as_buffer(void* handle) { return *static_cast<MetalBuffer*>(handle); }

void run(const Pipeline& pipeline, const void* arguments, const model::Launch& launch) try {
  Gpu& gpu = Gpu::instance();
  for (const model::Region& region : launch.regions) gpu.expect_allocated(region);
  gpu.launch(gpu.kernel(pipeline.kernel.c_str()), arguments, pipeline.features, launch);
} catch (const std::runtime_error& error) {
  fail(ErrorKind::device, "{} faults: {}", pipeline.kernel, error.what());
}

}  // namespace

int model::pipelines_built() { return pipeline_count; }

/// For a test in Python: a buffer that is never released, whose first field points to its memory.
extern "C" FOVEAL_API void* foveal_new_metal_buffer(size_t bytes) {
  return (new metal::driver::Object(metal::driver::new_buffer(bytes)))->get();
}

namespace metal::driver {

int system_version() {
  const std::string version = platform::variable("FOVEAL_MODEL_MACOS");
  return version.empty() ? 14 : std::stoi(version);
}

std::vector<shader::Gpu> find_gpus() {
  const model::Module& module = Gpu::instance().module();
  if (module.kind != DeviceKind::metal) return {};
  return {{fmt::format("model of {}", module.gpu), module.family, model::kProcessors, {}}};
}

Object new_buffer(size_t bytes) {
  std::byte* memory = Gpu::instance().allocate(bytes);
  if (memory == nullptr) return nullptr;
  const void* address = std::exchange(model::next_gpu_address, nullptr);
  return {new MetalBuffer{memory, address != nullptr ? address : memory, bytes},
          [](MetalBuffer* buffer) {
            Gpu::instance().release(buffer->memory);
            delete buffer;
          }};
}

std::byte* contents(Handle buffer) { return as_buffer(buffer).memory; }

Extent extent(Handle buffer) {
  return {reinterpret_cast<uintptr_t>(as_buffer(buffer).gpu_address), as_buffer(buffer).bytes};
}

bool tracks_hazards(Handle buffer) { return as_buffer(buffer).tracks_hazards; }

Object new_pipeline(const std::string& kernel, const Constants& constants) {
  ++pipeline_count;
  return std::make_shared<Pipeline>(Pipeline{kernel, std::bit_cast<kernels::Features>(constants)});
}

/// A kernel reaches only the buffers that are named to its encoder.
void encode(const Encoding& work, Handle command_buffer) {
  model::Launch launch{.groups = work.grid.groups,
                       .threads = work.grid.threads,
                       .shared_bytes = work.grid.shared_bytes};
  for (const auto& [buffer, is_written] : work.buffers) {
    const auto begin = reinterpret_cast<uintptr_t>(as_buffer(buffer).memory);
    launch.regions.push_back({begin, begin + as_buffer(buffer).bytes, is_written});
  }
  const auto command = [launch, pipeline = static_cast<Pipeline*>(work.pipeline),
                        arguments = std::vector(work.arguments.begin(), work.arguments.end())] {
    run(*pipeline, arguments.data(), launch);
  };
  if (command_buffer == nullptr) return command();
  static_cast<model::CommandBuffer*>(command_buffer)->commands.emplace_back(command);
}

void keep_until_completed(const Object& buffer, Handle command_buffer) {
  static_cast<model::CommandBuffer*>(command_buffer)->kept.push_back(buffer);
}

Object queue_of(Handle command_buffer) {
  return static_cast<model::CommandBuffer*>(command_buffer)->queue;
}

void await_committed(Handle callers_queue) {
  for (model::CommandBuffer* running :
       std::exchange(*static_cast<model::CommandQueue*>(callers_queue), {}))
    running->run();
}

}  // namespace metal::driver
}  // namespace foveal
