#pragma once

#include "core/route.hpp"

namespace foveal::cpu {

std::span<const Route> routes();

}  // namespace foveal::cpu
