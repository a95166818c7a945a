// Metal's objects on the model, for the tests of a caller's own.
#pragma once

#include <functional>

#include "metal/driver.hpp"

namespace foveal::model {

struct MetalBuffer {
  std::byte* memory;
  const void* gpu_address;
  size_t bytes;
  bool tracks_hazards = true;
};

struct CommandBuffer;
/// The command buffers that have been committed, and have yet to run.
using CommandQueue = std::vector<CommandBuffer*>;

/// It retains nothing that its commands use, as Metal's need not.
struct CommandBuffer {
  std::vector<std::function<void()>> commands;
  std::vector<metal::driver::Object> kept;
  std::shared_ptr<CommandQueue> queue = std::make_shared<CommandQueue>();

  void commit() { queue->push_back(this); }
  void run() {
    for (const auto& command : commands) command();
    *this = {};
  }
};

int pipelines_built();

/// Gives the next buffer another address than that of its memory. No kernel can follow that.
inline thread_local const void* next_gpu_address = nullptr;

}  // namespace foveal::model
