#pragma once

#include "core/backend.hpp"

namespace foveal::metal {

const Backend& backend();

}  // namespace foveal::metal
