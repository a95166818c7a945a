// What the host hands the wide kernel.
#pragma once

#include "cuda/sm90/arguments.hpp"

namespace foveal::cuda::sm90::wide {

inline constexpr int kKeys = 64;
inline constexpr int kMaxD = 576;
/// A 64 x 512 output is half of all registers, so two warpgroups hold a half of its channels each.
inline constexpr int kHalves = 2;
inline constexpr int kHalfChannels = 256;
inline constexpr int kMaxDv = kHalves * kHalfChannels;
/// The pairs of channels that the kernel can turn back: the last ones of a half.
inline constexpr int kRotaryPairs = 32;

/// How keys reach shared memory: by TMA, gathered a row at a time, or gathered as fp8_bf16.
enum class Loads { boxes, rows, mixed_rows };

struct WideArguments : Arguments {
  /// The blocks in a cluster, a slab each. They take turns to load a panel for all.
  int team;
  /// The values are the keys' first channels, and are loaded once for both products.
  bool shares_values;
  bool general_scores;
  /// For a gathering kernel, the call itself. With listed keys, `problem` is the same call with the
  /// places in each query's list for keys.
  Problem source;
};

/// One that `transforms` rotates and quantizes its output.
Kernel find_kernel(DType dtype, Loads loads, bool transforms);

}  // namespace foveal::cuda::sm90::wide
