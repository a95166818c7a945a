// How the bias's gradient, the sum of dS over the bias's broadcast axes, is shared out. A thread
// block computes dS again for every block of scores that adds to one block of the gradient, and
// sums them in its registers.
#pragma once

#include "core/arena.hpp"
#include "cuda/backward/job.hpp"

namespace foveal::cuda::backward {

struct BiasSum {
  /// The queries, and the keys, of a block.
  int side = 0;
  /// By the bias's axes: the gradient's blocks, and the blocks of scores that add to each.
  int blocks[4] = {};
  int members[4] = {};
  /// The thread blocks that share a block's members.
  int parts = 1;
  /// Whether sums are left in `partials` for a last pass: [part, block, query, key].
  bool has_partials = false;
  float* partials = nullptr;

  BiasSum() = default;
  /// `workers` thread blocks run at a time.
  BiasSum(const BackwardProblem& p, int block_side, int workers, Arena& arena);

  [[nodiscard]] FOVEAL_SHARED int block_count() const {
    return blocks[0] * blocks[1] * blocks[2] * blocks[3];
  }
  [[nodiscard]] FOVEAL_SHARED int64_t member_count() const {
    return int64_t{members[0]} * members[1] * members[2] * members[3];
  }
};

}  // namespace foveal::cuda::backward
