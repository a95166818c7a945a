#include "cpu/task_feed.hpp"

#include <utility>

#include "cpu/cancellation.hpp"

namespace foveal::cpu {

std::optional<Task> TaskFeed::take() {
  if (is_cancelled()) return {};
  return peeked_ ? std::exchange(peeked_, {}) : draw();
}

bool TaskFeed::is_cancelled() const {
  return cancellation_ != nullptr && cancellation_->is_requested();
}

const Task* TaskFeed::peek() {
  const auto leaves_enough = [&] {
    return tasks_.size() - claimed_.load(std::memory_order_relaxed) > 2 * grain_ * (workers_ - 1);
  };
  if (!peeked_ && (next_ < end_ || leaves_enough())) peeked_ = draw();
  return peeked_ ? &*peeked_ : nullptr;
}

std::optional<Task> TaskFeed::draw() {
  while (true) {
    if (next_ == end_) {
      next_ = claimed_.fetch_add(grain_, std::memory_order_relaxed);
      end_ = next_ + grain_;
    }
    if (next_ >= tasks_.size()) return {};
    // A row block of few queries leaves some of its pieces empty.
    if (const Task task = tasks_[next_++]; task.queries.count > 0) return task;
  }
}

}  // namespace foveal::cpu
