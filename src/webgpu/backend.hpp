#pragma once

#include "core/backend.hpp"

namespace foveal::webgpu {

const Backend& backend();

}  // namespace foveal::webgpu
