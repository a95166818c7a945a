// A stand-in for libamdhip64 with three GPUs, which runs kernels on the model.
#pragma once

#include <set>
#include <string>

namespace foveal::model {

/// The last device is of a kind that no build has kernels for.
inline constexpr int kHipDevices = 3;

struct HipLog {
  int current_device = 0;
  /// Where work was queued.
  std::set<int> devices;
  std::set<void*> streams;
  int live_allocations = 0;
  int modules_loaded = 0;
  int last_error = 0;
};

__attribute__((visibility("default"))) HipLog& hip_log();

}  // namespace foveal::model
