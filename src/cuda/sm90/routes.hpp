#pragma once

#include "core/route.hpp"

namespace foveal::cuda::sm90 {

Route prefill_route();
Route decode_route();

}  // namespace foveal::cuda::sm90
