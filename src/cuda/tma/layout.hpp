// How tiles lie in the shared memory of the kernels that load with TMA.
#pragma once

#include "core/portable.hpp"

namespace foveal::cuda {

/// The rows of one wgmma, which is what a warpgroup computes.
inline constexpr int kSlabRows = 64;
/// Tiles lie in shared memory as panels whose rows are one 128-byte swizzle wide.
inline constexpr int kPanelChannels = 64;
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kSharedLimit = 227 * 1024;
/// A tensor map takes strides below this many bytes.
inline constexpr int64_t kTmaStrideLimit = int64_t{1} << 40;

}  // namespace foveal::cuda
