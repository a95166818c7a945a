#pragma once

#include "core/route.hpp"
#include "foveal/doctor.hpp"

namespace foveal::verify {

/// `check_route` for a route that need not be in a back end's list.
Checkup examine(const Route& route, Device device);

}  // namespace foveal::verify
