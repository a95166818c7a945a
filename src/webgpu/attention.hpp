// Runs a route's kernels over a problem of any size, within the device's limits.
#pragma once

#include "webgpu/pass.hpp"

namespace foveal::webgpu {

enum class Scores {
  fused,
  /// Written out, and turned into probabilities by a pass of their own.
  separate,
  /// Written out with each block's row max, and exponentiated as the value pass reads them.
  folded,
};

/// How a variant of a route computes a problem.
struct Scheme {
  /// With its tile's constants. Those of the problem's formats are added to them.
  Kernel kernel;
  Grid grid;
  /// The share of the device's arithmetic that the kernel turns into attention. Matrices exceed 1.
  double efficiency = 1;
  Scores scores = Scores::fused;
};

/// What is assumed of a kind of device, since WebGPU tells none of it. The numbers are round
/// guesses, not fits.
struct Capacity {
  /// The threads that keep it busy.
  int threads;
  double flops;
  double bytes_per_second;
  /// The arithmetic that the slowest of its kind finishes well within a watchdog's two seconds.
  double flops_per_submission;
};

Capacity capacity_of(const Facts& facts);

/// The most keys that a row can have.
int64_t keys_per_row(const Problem& p);

size_t workspace_bytes(const Problem& p, const Scheme& scheme);
void attend(const Problem& p, const Scheme& scheme, std::byte* workspace);

}  // namespace foveal::webgpu
