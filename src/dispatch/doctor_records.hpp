// Doctor's records: which routes have passed `foveal doctor` on which devices.
#pragma once

#include "core/route.hpp"

namespace foveal {

/// Reads the stored record. One that is missing, damaged or from another version is no pass.
bool load_pass(const Route& route, Device device);
void store_pass(const Route& route, Device device, bool passed);

/// The route's own evidence, or hardware if it has a pass on this device. A process reads each
/// record once, so that no call waits for a disk.
Evidence evidence_on(const Route& route, Device device);

}  // namespace foveal
