#pragma once

#include "core/route.hpp"

namespace foveal::metal {

const Backend& backend();

}  // namespace foveal::metal
