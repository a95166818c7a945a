// Doctor's records: which routes have passed `foveal doctor` on which devices.
#pragma once

#include "core/route.hpp"

namespace foveal {

/// Whether the route has passed. A record that is damaged or from another version does not count.
bool load_record(const Route& route, Device device);
void store_record(const Route& route, Device device, bool passed);

/// The route's own evidence, or hardware if it has passed on this device. A process reads each
/// record once, so that no call waits for a disk.
Evidence evidence_on(const Route& route, Device device);

}  // namespace foveal
