// A framework's OpenMP threads as a pool. They spin between its operators, so threads of Foveal's
// own would have to share their CPUs.
#pragma once

#include <atomic>
#include <foveal/context.hpp>
#include <thread>

namespace foveal::python {

class OpenMpPool final : public ThreadPool {
 public:
  /// `GOMP_parallel`, which GNU's, LLVM's and Intel's runtimes export. Foveal links none of them.
  using Parallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

  OpenMpPool(Parallel parallel, int size) : parallel_(parallel), size_(size) {}

  /// GNU's runtime in a forked child waits for ever for the threads that only its parent has.
  static inline bool is_forked = false;

  /// Null stands for Foveal's own pool.
  ThreadPool* if_usable() { return is_forked && size_ > 1 ? nullptr : this; }

  [[nodiscard]] int size() const override { return size_; }

  void run(int workers, const std::function<void(int)>& work) override {
    // Worker 0 is kept for the calling thread, since only that thread checks for interrupts.
    const std::thread::id caller = std::this_thread::get_id();
    std::atomic<int> next = 1;
    auto take_turns = [&] {
      int worker = std::this_thread::get_id() == caller ? 0 : next++;
      for (; worker < workers; worker = next++) work(worker);
    };
    if (workers <= 1) return take_turns();
    // Always ask for all threads: GNU's OpenMP ends those that a smaller region leaves out.
    const auto body = [](void* turns) { (*static_cast<decltype(take_turns)*>(turns))(); };
    parallel_(body, &take_turns, size_, 0);
  }

 private:
  Parallel parallel_;
  int size_;
};

}  // namespace foveal::python
