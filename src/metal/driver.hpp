// All that the back end asks of Metal. driver.cpp has Apple's calls, and the tests have a model's.
#pragma once

#include <array>
#include <map>
#include <memory>

#include "shader/backend.hpp"

namespace foveal::metal::driver {

/// An MTLBuffer or an MTLCommandBuffer that someone else keeps alive.
using Handle = void*;
/// An MTLBuffer, a pipeline or an MTLCommandQueue, retained.
using Object = std::shared_ptr<void>;
/// The values of the function constants, by their index.
using Constants = std::array<uint32_t, sizeof(kernels::Features) / sizeof(uint32_t)>;

struct Extent {
  uintptr_t gpu_address;
  size_t bytes;
};

struct Encoding {
  Handle pipeline;
  std::span<const std::byte> arguments;
  shader::Grid grid;
  /// The buffers that the arguments point into, and whether each is written.
  std::map<Handle, bool> buffers;
};

/// As in 14 for macOS 14.5.
int system_version();

/// One GPU or none. The functions below need one.
std::vector<shader::Gpu> find_gpus();

/// Null if there is not that much memory.
Object new_buffer(size_t bytes);
/// The host's address of a buffer. Null for a private one, which `new_buffer` never gives.
std::byte* contents(Handle buffer);
Extent extent(Handle buffer);
bool tracks_hazards(Handle buffer);

Object new_pipeline(const std::string& kernel, const Constants& constants);

/// Without a command buffer, the work gets one of its own and is awaited.
void encode(const Encoding& work, Handle command_buffer);
void keep_until_completed(const Object& buffer, Handle command_buffer);

Object queue_of(Handle command_buffer);
/// Waits for the command buffers that have been committed to a queue.
void await_committed(Handle callers_queue);

}  // namespace foveal::metal::driver
