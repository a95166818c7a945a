#pragma once

#include "core/route.hpp"

namespace foveal::cuda::sm90 {

Route prefill_route();
Route decode_route();
Route fp8_route();
Route wide_route();
Route stream_route();
Route copy_route();

Refusal unavailable(Device device);

/// One multiprocessor's peak rates, and its share of L2's rate when all load at once.
inline constexpr double kFlopRate = 7.5e12;
inline constexpr double kLoadRate = 70e9;
inline constexpr double kBusyLoadRate = 45e9;

}  // namespace foveal::cuda::sm90
