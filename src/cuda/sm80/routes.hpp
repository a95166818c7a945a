#pragma once

#include "core/route.hpp"

namespace foveal::cuda::sm80 {

Refusal unavailable(Device device);

Route prefill_route();
Route decode_route();
Route short_route();
Route gather_route();

}  // namespace foveal::cuda::sm80
