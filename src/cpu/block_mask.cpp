#include "cpu/block_mask.hpp"

#include "core/block_mask_problem.hpp"
#include "cpu/thread_pool.hpp"

namespace foveal::cpu {

void make_block_mask(const BlockMaskProblem& p, const Context& context) {
  using Pass = BlockMaskProblem::Pass;
  constexpr double kSecondsPerElement = 0.5e-9;
  constexpr int kItemsAtOnce = 16;
  const double elements = p.pass == Pass::list
                              ? 1.0 * p.shape[3] + p.list_length
                              : 1.0 * p.to.block_queries.value() * p.to.block_keys.value();
  ThreadPool& pool = pool_of(context);
  const int workers =
      threads_worth(static_cast<double>(p.items()) * elements * kSecondsPerElement, pool.size());
  parallel_for(pool, workers, p.items(), kItemsAtOnce, [&](int /*worker*/, int64_t item) {
    const BlockMaskProblem::Place at = p.place_of(item);
    if (p.pass == Pass::sort) return p.set(at, p.sort_block(at, {}));
    if (p.pass == Pass::pack) return p.pack_block(at, {});
    p.clear_row(at, {});
    p.for_each_listed(at, {}, [&](BlockMaskProblem::Place block) { p.set(block, Cover::full); });
  });
}

}  // namespace foveal::cpu
