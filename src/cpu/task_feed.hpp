// How the workers of a call share out its tasks.
#pragma once

#include <atomic>
#include <optional>

#include "cpu/schedule.hpp"

namespace foveal::cpu {

/// One worker's tasks. Workers claim `grain` at a time, in rising order.
class TaskFeed {
 public:
  TaskFeed(const TaskList& tasks, std::atomic<int64_t>& claimed, int64_t grain, int workers)
      : tasks_(tasks), claimed_(claimed), grain_(grain), workers_(workers) {}

  std::optional<Task> take();

  /// What `take` will give, so that a kernel can fetch its operands ahead. Null at the end, and
  /// where claiming it early could leave another worker idle.
  const Task* peek();

 private:
  std::optional<Task> draw();

  const TaskList& tasks_;
  std::atomic<int64_t>& claimed_;
  int64_t grain_;
  int workers_;
  /// The rest of this worker's claim.
  int64_t next_ = 0;
  int64_t end_ = 0;
  std::optional<Task> peeked_;
};

}  // namespace foveal::cpu
