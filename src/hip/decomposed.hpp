#pragma once

#include "core/route.hpp"

namespace foveal::hip {

Route decomposed_route();

}  // namespace foveal::hip
