#include "cpu/launch.hpp"

#include <algorithm>
#include <memory>

#include "cpu/cancellation.hpp"
#include "cpu/thread_pool.hpp"
#include "cpu/workspace.hpp"

namespace foveal::cpu {
namespace {

/// A call that is estimated to be shorter ends soon enough, and is spared the checks.
constexpr double kSecondsWorthInterrupting = 0.01;

/// Short tasks are claimed several at a time, which also lets a worker read memory in order.
double seconds_per_claim(double seconds_per_worker) {
  return std::clamp(seconds_per_worker / 24, 8e-6, 64e-6);
}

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
  Workspace workspace(p, schedule, threads, memory);
  if (workspace.job.maps) fill_maps(p, workspace.job.maps, pool_of(context), threads);
  const TaskList tasks(p, schedule, workspace.first_blocks);
  if (schedule.splits > 1) {
    std::uninitialized_value_construct_n(workspace.job.splits_done, tasks.row_blocks());
  }
  const auto count = static_cast<double>(tasks.size());
  const int workers = threads_worth(seconds, static_cast<int>(std::min<double>(threads, count)));
  const auto grain =
      static_cast<int64_t>(1 + count * seconds_per_claim(seconds / workers) / (seconds + 1e-9));
  std::atomic<int64_t> claimed = 0;
  const auto work = [&](int worker, Cancellation* cancellation) {
    TaskFeed feed(tasks, claimed, grain, workers, cancellation);
    Scratch scratch = workspace.scratch(worker);
    scratch.feed = &feed;
    while (const std::optional<Task> task = feed.take()) kernel(workspace.job, *task, scratch);
  };
  const auto on_each_worker = [&](const auto& body) {
    workers > 1 ? run_workers(pool_of(context), workers, body) : body(0);
  };
  if (seconds < kSecondsWorthInterrupting || !context.check_interrupt) {
    on_each_worker([&](int worker) { work(worker, nullptr); });
  } else {
    Cancellation cancellation(context);
    on_each_worker(
        [&](int worker) { cancellation.run_worker([&] { work(worker, &cancellation); }); });
    cancellation.rethrow();
  }
  clear_padding(p);
}

}  // namespace foveal::cpu
