#pragma once

#include "core/backend.hpp"

namespace foveal::hip {

const Backend& backend();

}  // namespace foveal::hip
