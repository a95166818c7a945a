#pragma once

#include "core/backend.hpp"

namespace foveal::cuda {

/// Times work between two events.
Stopwatch stopwatch(Device device, const Context& context, Operands operands);

}  // namespace foveal::cuda
