#include "cuda/backward/bias_sum.hpp"

#include <algorithm>

namespace foveal::cuda::backward {

BiasSum::BiasSum(const BackwardProblem& p, int block_side, int workers, Arena& arena)
    : side(block_side) {
  const int extents[4] = {p.batch, p.heads, p.max_queries, p.max_keys};
  for (int axis = 0; axis < 4; ++axis) {
    const int unit = axis < 2 ? 1 : side;
    blocks[axis] = ceil_div(p.bias_shape[axis], unit);
    members[axis] = p.bias_shape[axis] == 1 ? ceil_div(extents[axis], unit) : 1;
  }
  // Fill the GPU once, or a few times where once would leave much of it idle.
  const auto fill = [&](int64_t count) {
    const int64_t total = count * std::max(block_count(), 1);
    return static_cast<double>(total) / static_cast<double>(round_up<int64_t>(total, workers));
  };
  for (int count = 2; count <= std::min<int64_t>(member_count(), workers); ++count) {
    if (fill(parts) < 0.9 && fill(count) > fill(parts)) parts = count;
  }
  has_partials = parts > 1 || p.bias_shape[2] == 1 || p.bias_shape[3] == 1;
  if (has_partials) partials = arena.take<float>(int64_t{parts} * block_count() * side * side);
}

}  // namespace foveal::cuda::backward
