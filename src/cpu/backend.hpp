#pragma once

#include "core/route.hpp"

namespace foveal::cpu {

const Backend& backend();

}  // namespace foveal::cpu
