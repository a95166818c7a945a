#pragma once

#include "core/route.hpp"

namespace foveal::hip {

const Backend& backend();

}  // namespace foveal::hip
