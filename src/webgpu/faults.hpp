// The search for faults in a call's index arrays, which wgsl/faults.wgsl does on the device.
#pragma once

#include "core/cache_problem.hpp"
#include "webgpu/launch.hpp"

namespace foveal::webgpu {

/// It has no dispatch for a call without index arrays, and one unless those exceed a binding.
class FaultSearch {
 public:
  explicit FaultSearch(const Problem& p);
  explicit FaultSearch(const AppendProblem& p);

  /// Submits the call's own work. A submission costs the host far more than a dispatch, so one
  /// dispatch of the search goes with it.
  void submit_after(std::vector<Launch> work);
  void submit_rest();

 private:
  Device device_;
  std::vector<Launch> launches_;
};

}  // namespace foveal::webgpu
