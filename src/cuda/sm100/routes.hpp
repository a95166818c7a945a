#pragma once

#include "core/route.hpp"

namespace foveal::cuda::sm100 {

Route decode_route();
Route prefill_route();
Route wide_route();

}  // namespace foveal::cuda::sm100
