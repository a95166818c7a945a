#pragma once

#include "core/route.hpp"

namespace foveal::cpu::backward {

Route route(Evidence evidence);

}  // namespace foveal::cpu::backward
