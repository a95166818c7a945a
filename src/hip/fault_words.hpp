// The word of host memory in which each device's kernels report faults.
#pragma once

#include "hip/runtime.hpp"

namespace foveal::hip {

/// It is never freed, since a captured graph may hold its address.
std::byte* fault_word(Device device);

/// As `Backend`'s.
FaultCode take_fault(Device device);
std::vector<Device> await_used_devices();

}  // namespace foveal::hip
