#pragma once

#include <chrono>

#include "foveal/context.hpp"

namespace foveal {

/// Paces a long call's use of `Context::check_interrupt`.
class InterruptCheck {
 public:
  explicit InterruptCheck(const Context& context) : check_(context.check_interrupt) {}

  [[nodiscard]] bool is_due() const { return check_ && Clock::now() >= due_; }

  /// Throws what the caller's function throws.
  void run() {
    check_();
    due_ = Clock::now() + kInterval;
  }

 private:
  using Clock = std::chrono::steady_clock;
  /// Python's check may wait 5 ms for the GIL.
  static constexpr std::chrono::milliseconds kInterval{100};

  const std::function<void()>& check_;
  Clock::time_point due_ = Clock::now() + kInterval;
};

}  // namespace foveal
