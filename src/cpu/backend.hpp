#pragma once

#include "core/backend.hpp"

namespace foveal::cpu {

const Backend& backend();

}  // namespace foveal::cpu
