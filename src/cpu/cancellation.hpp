// Ends the workers of a long call when its caller is interrupted.
#pragma once

#include <atomic>
#include <cfenv>
#include <exception>
#include <thread>

#include "core/interrupt.hpp"

namespace foveal::cpu {

/// Make it on the calling thread, which alone runs `Context::check_interrupt`.
class Cancellation {
 public:
  explicit Cancellation(const Context& context);

  /// Whether the workers should stop. They ask between pieces of their work.
  bool is_requested();

  /// Runs one worker. The calling thread then keeps checking until the other workers that have
  /// started are done: it could not do so while the pool waits for them.
  void run_worker(const std::function<void()>& work);

  /// Throws what ended the call, if anything did.
  void rethrow() const;

 private:
  [[nodiscard]] bool is_caller() const { return std::this_thread::get_id() == caller_; }

  InterruptCheck check_;
  std::thread::id caller_ = std::this_thread::get_id();
  std::fenv_t callers_mode_{};
  std::exception_ptr cause_;
  std::atomic<bool> is_requested_ = false;
  std::atomic<int> running_ = 0;
};

}  // namespace foveal::cpu
