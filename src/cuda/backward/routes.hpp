#pragma once

#include <vector>

#include "core/route.hpp"

namespace foveal::cuda::backward {

std::vector<Route> routes();

}  // namespace foveal::cuda::backward
