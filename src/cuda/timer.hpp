#pragma once

#include "core/backend.hpp"

namespace foveal::cuda {

/// Times work between two events.
Timer timer(Device device, const Context& context, Operands operands);

}  // namespace foveal::cuda
