// Which calls a wide kernel takes, and how it reads them. Blackwell's follows the same rules.
#pragma once

#include "cuda/tma/arguments.hpp"

namespace foveal::cuda::wide {

inline constexpr int kKeys = 64;
inline constexpr int kMaxD = 576;
/// A 64 x 512 output is half of all registers, so two warpgroups hold a half of its channels each.
inline constexpr int kHalves = 2;
inline constexpr int kHalfChannels = 256;
inline constexpr int kMaxDv = kHalves * kHalfChannels;
/// The pairs of channels that the kernel can turn back: the last ones of a half.
inline constexpr int kRotaryPairs = 32;

Refusal beyond_limits(const Problem& p);

/// Whether keys are fetched a row at a time, and not by TMA.
bool gathers(const Problem& p);

/// `shares_values`, in both segments and with the scales.
bool shares_all_values(const Problem& p);

/// With listed keys, the scheduler deals out the places in each query's list as if they were keys,
/// and packed queries as if they were one sequence. It goes with `TileShape::has_equal_tiles`.
Problem as_scheduled(Problem p);

/// Whether the kernel can rotate and quantize this output itself.
bool transforms_output(const Problem& p);

/// A gathering kernel needs no maps of the keys, whose format TMA may not know.
TmaArguments describe_for_gathering(const Problem& p, const Schedule& schedule);

}  // namespace foveal::cuda::wide
