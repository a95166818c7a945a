// What the host hands the wide kernel.
#pragma once

#include "cuda/sm90/kernels.hpp"
#include "cuda/tma/wide_rules.hpp"

namespace foveal::cuda::sm90::wide {

using namespace cuda::wide;

/// How keys reach shared memory: by TMA, or gathered a row at a time. Those rows have 16 bits, or
/// are fp8_bf16, or are fp8 or fp8_ds_mla.
enum class Loads { boxes, rows, mixed_rows, fp8_rows };

constexpr bool widens(Loads loads) {
  return loads == Loads::mixed_rows || loads == Loads::fp8_rows;
}

/// A copy of an fp8 cache, which keeps its scales, is loaded by TMA.
constexpr bool may_have_head_scales(Loads loads, bool transforms) {
  return loads == Loads::fp8_rows || (loads == Loads::boxes && !transforms);
}

/// What a kernel does beside attention: rotate and quantize its output, or follow `SharedPrefixes`.
enum class Extras { none, transforms, shares_prefixes };

struct WideArguments : TmaArguments {
  /// The blocks in a cluster, a slab each. They take turns to load a panel for all.
  int cluster_size;
  /// The values are the keys' first channels, and are loaded once for both products.
  bool shares_values;
  bool general_scores;
  /// The rows in shared memory are codes, and each head of a sequence has one scale for them.
  bool has_head_scales;
  /// For a gathering kernel, the call itself. With listed keys, `problem` is the same call with the
  /// places in each query's list for keys.
  Problem source;
};

Kernel find_kernel(DType dtype, Loads loads, Extras extras);

}  // namespace foveal::cuda::sm90::wide
