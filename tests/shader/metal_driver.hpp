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

/// It retains nothing that its commands use, as Metal's need not.
struct CommandBuffer {
  std::vector<std::function<void()>> commands;
  std::vector<metal::driver::Object> kept;

  void commit() {
    for (const auto& command : commands) command();
    *this = {};
  }
};

int pipelines_built();

/// Gives the next buffer another address than that of its memory. No kernel can follow that.
inline thread_local const void* next_gpu_address = nullptr;

}  // namespace foveal::model
