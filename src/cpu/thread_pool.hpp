#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

#include "foveal/context.hpp"

namespace foveal::cpu {

inline constexpr int kMaxThreads = 1024;
/// A thread waits this long for the rest of its call before it sleeps. A virtual CPU can take as
/// long to wake.
inline constexpr std::chrono::microseconds kWaitTime{3000};

template <class Ready>
void spin_until(const Ready& ready, std::chrono::microseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!ready() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

/// The context's pool, else the built-in one.
ThreadPool& pool_of(const Context& context);

/// How many of the pool's threads `seconds` of work are worth. Waking one costs microseconds.
int threads_worth(double seconds, int available);

/// Calls `work(worker)` on `workers` threads that round and flush as the caller does.
void run_workers(ThreadPool& pool, int workers, const std::function<void(int)>& work);

/// Calls `work(worker, index)` for each index below `count`. Workers claim `grain` at a time, in
/// rising order. A single worker is the calling thread, and leaves the pool asleep.
template <class Work>
void parallel_for(ThreadPool& pool, int workers, int64_t count, int64_t grain, const Work& work) {
  if (workers <= 1) {
    for (int64_t index = 0; index < count; ++index) work(0, index);
    return;
  }
  std::atomic<int64_t> next = 0;
  run_workers(pool, workers, [&](int worker) {
    for (int64_t first = 0; (first = next.fetch_add(grain, std::memory_order_relaxed)) < count;) {
      for (int64_t index = first; index < count && index < first + grain; ++index) {
        work(worker, index);
      }
    }
  });
}

}  // namespace foveal::cpu
