// A stand-in for libamdhip64 with three GPUs, which runs kernels on the model.
#pragma once

#include <functional>
#include <set>
#include <vector>

namespace foveal::model {

/// The last device is of a kind that no build has kernels for.
inline constexpr int kHipDevices = 3;

struct HipLog {
  int current_device = 0;
  /// Where work was queued.
  std::set<int> devices;
  std::set<void*> streams;
  /// Calls of hipMalloc and of hipMallocAsync.
  int plain_allocations = 0;
  int async_allocations = 0;
  /// Calls that wait for the whole device.
  int device_waits = 0;
  int event_waits = 0;
  int kernels = 0;
  int modules_loaded = 0;
  int last_error = 0;

  /// While this is set, launches and frees go into `graph`, and what a capture forbids fails.
  bool is_capturing = false;
  bool is_relaxed = false;
  std::vector<std::function<void()>> graph;
};

__attribute__((visibility("default"))) HipLog& hip_log();

}  // namespace foveal::model
