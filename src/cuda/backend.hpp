#pragma once

#include "core/route.hpp"

namespace foveal::cuda {

const Backend& backend();

}  // namespace foveal::cuda
