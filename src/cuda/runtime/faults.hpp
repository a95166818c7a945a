// The word in host memory through which a device's kernels report a fault in an index array.
#pragma once

#include <vector>

#include "core/faults.hpp"

namespace foveal::cuda {

/// The word's address for kernels. It never changes, so captured graphs report too. The device must
/// be current.
FaultCode* fault_flag(Device device);

/// Reads and clears the word, without waiting.
FaultCode take_fault(Device device);

/// Waits for the devices whose word has been handed out, and returns them.
std::vector<Device> await_used_devices();

}  // namespace foveal::cuda
