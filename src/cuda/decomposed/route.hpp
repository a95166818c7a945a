#pragma once

#include "core/route.hpp"

namespace foveal::cuda {

Route decomposed_route();

}  // namespace foveal::cuda
