// How the workers of a call share out its tasks.
#pragma once

#include <atomic>
#include <optional>

#include "cpu/schedule.hpp"

namespace foveal::cpu {

class Cancellation;

/// One worker's tasks. Workers claim `grain` at a time, in rising order.
class TaskFeed {
 public:
  /// `cancellation` is null in a call that cannot be interrupted.
  TaskFeed(const TaskList& tasks, std::atomic<int64_t>& claimed, int64_t grain, int workers,
           Cancellation* cancellation)
      : tasks_(tasks),
        claimed_(claimed),
        grain_(grain),
        workers_(workers),
        cancellation_(cancellation) {}

  std::optional<Task> take();

  /// What `take` will give, so that a kernel can fetch its operands ahead. Null at the end, and
  /// where claiming it early could leave another worker idle.
  const Task* peek();

  /// Whether the call has been interrupted. A kernel asks within a long task, and drops it if so.
  [[nodiscard]] bool is_cancelled() const;

 private:
  std::optional<Task> draw();

  const TaskList& tasks_;
  std::atomic<int64_t>& claimed_;
  int64_t grain_;
  int workers_;
  Cancellation* cancellation_;
  /// The rest of this worker's claim.
  int64_t next_ = 0;
  int64_t end_ = 0;
  std::optional<Task> peeked_;
};

}  // namespace foveal::cpu
