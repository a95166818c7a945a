#pragma once

#include "core/backend.hpp"

namespace foveal::cuda {

const Backend& backend();

}  // namespace foveal::cuda
