#pragma once

#include "core/route.hpp"

namespace foveal::webgpu {

std::span<const Route> routes();

}  // namespace foveal::webgpu
