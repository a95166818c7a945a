#include "cpu/cancellation.hpp"

#include "cpu/thread_pool.hpp"

namespace foveal::cpu {

Cancellation::Cancellation(const Context& context) : check_(context) {
  std::fegetenv(&callers_mode_);
}

bool Cancellation::is_requested() {
  if (is_requested_ || !is_caller() || !check_.is_due()) return is_requested_;
  // The caller's code must not run with subnormals flushed, as the kernels have them.
  std::fenv_t kernels_mode;
  std::fegetenv(&kernels_mode);
  std::fesetenv(&callers_mode_);
  try {
    check_.run();
  } catch (...) {
    cause_ = std::current_exception();
    is_requested_ = true;
  }
  std::fesetenv(&kernels_mode);
  return is_requested_;
}

void Cancellation::run_worker(const std::function<void()>& work) {
  ++running_;
  work();
  --running_;
  if (!is_caller()) return;
  const auto is_over = [&] { return running_ == 0 || is_requested(); };
  spin_until(is_over, kWaitTime);
  while (!is_over()) std::this_thread::sleep_for(std::chrono::microseconds(200));
}

void Cancellation::rethrow() const {
  if (cause_) std::rethrow_exception(cause_);
}

}  // namespace foveal::cpu
