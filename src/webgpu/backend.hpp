#pragma once

#include "core/route.hpp"

namespace foveal::webgpu {

const Backend& backend();

}  // namespace foveal::webgpu
