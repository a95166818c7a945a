#include "cuda/backward/sm90/kernels.hpp"
#include "cuda/tma/arguments.hpp"

namespace foveal::cuda::backward::sm90 {

void launch_with_maps(const Kernel& kernel, const Arguments& arguments, Grid grid,
                      const Context& context) {
  const BackwardProblem& p = arguments.job.problem;
  const auto map_of = [](const Rows& rows, int heads, int channels) {
    return tensor_map(rows, heads, channels, kSlabRows, 1);
  };
  const TmaJob described{
      arguments,
      map_of(p.q, p.heads, p.d),
      map_of(p.k, p.kv_heads, p.d),
      map_of(p.v, p.kv_heads, p.dv),
      map_of(p.d_out, p.heads, p.dv),
      kernel.scores == Scores::biased ? map_of(bias_rows(p), p.heads, p.max_keys) : CUtensorMap{}};
  launch(kernel.function, &described, grid, p.device, context);
}

}  // namespace foveal::cuda::backward::sm90
