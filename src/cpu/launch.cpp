#include "cpu/launch.hpp"

#include <algorithm>
#include <memory>

#include "cpu/thread_pool.hpp"
#include "cpu/workspace.hpp"

namespace foveal::cpu {
namespace {

/// Tasks shorter than this are claimed several at a time.
constexpr double kSecondsPerClaim = 8e-6;

void clear_padding(const Problem& p) {
  for (int token = first_padding_token(p); token < p.q.token_count; ++token) {
    for (int head = 0; head < p.heads; ++head) {
      std::byte* out = p.out.row({0, token}, head);
      for (int c = 0; c < p.dv; ++c) store_number(out + c * p.out.channel_stride, p.out.dtype, 0);
      if (p.lse) store(p.lse.at(0, token, head), -kInfinity);
    }
  }
}

}  // namespace

void launch(AttentionKernel kernel, const Problem& p, const Schedule& schedule, int threads,
            double seconds, std::byte* memory, const Context& context) {
  const Workspace workspace(p, schedule, threads, memory);
  const TaskList tasks(p, schedule, workspace.first_blocks);
  if (schedule.splits > 1) {
    std::uninitialized_value_construct_n(workspace.job.splits_done, tasks.units());
  }
  const auto count = static_cast<double>(tasks.size());
  const int workers = threads_worth(seconds, static_cast<int>(std::min<double>(threads, count)));
  const auto grain = static_cast<int64_t>(1 + count * kSecondsPerClaim / (seconds + 1e-9));
  parallel_for(pool_of(context), workers, tasks.size(), grain, [&](int worker, int64_t index) {
    kernel(workspace.job, tasks[index], workspace.scratch(worker));
  });
  clear_padding(p);
}

}  // namespace foveal::cpu
