// What threads share, for ThreadSanitizer. Results go through plain memory, so that a missing
// order between threads is a race that it reports.
#include <gtest/gtest.h>

#include <numeric>
#include <thread>
#include <vector>

#include "core/settings.hpp"
#include "cpu/cancellation.hpp"
#include "cpu/thread_pool.hpp"
#include "tuning/memo.hpp"

namespace foveal {
namespace {

constexpr int kRounds = 200;

/// Calls `work(thread, round)` on four threads at once.
void on_threads(const std::function<void(int, int)>& work) {
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread] {
      for (int round = 0; round < kRounds; ++round) work(thread, round);
    });
  }
}

TEST(Races, CallersShareThePoolWhileItIsResized) {
  on_threads([](int thread, int round) {
    if (round % 16 == 0) set_num_threads((thread + round / 16) % 5);
    std::vector<int> results(50);
    cpu::parallel_for(cpu::pool_of({}), 2 + round % 4, std::ssize(results), 3,
                      [&](int /*worker*/, int64_t index) {
                        results[index] += round;
                        if (index == 0) std::this_thread::yield();
                      });
    EXPECT_EQ(std::accumulate(results.begin(), results.end(), 0), 50 * round);
  });
}

TEST(Races, AnInterruptEndsEveryWorker) {
  set_num_threads(4);
  const std::thread::id caller = std::this_thread::get_id();
  const Context context{.check_interrupt = [&] { throw std::this_thread::get_id() == caller; }};
  cpu::Cancellation cancellation(context);
  cpu::run_workers(cpu::pool_of({}), 4, [&](int /*worker*/) {
    cancellation.run_worker([&] {
      while (!cancellation.is_requested()) std::this_thread::yield();
    });
  });
  try {
    cancellation.rethrow();
    ADD_FAILURE() << "the interrupt was lost";
  } catch (bool was_on_caller) {
    EXPECT_TRUE(was_on_caller);
  }
}

TEST(Races, TheMemoIsReadWhileItGrowsAndForgets) {
  static tuning::Memo<std::string> memo;
  on_threads([](int thread, int round) {
    // These ids share a chain.
    const int id = round % 8 * 251;
    const auto text = [&] { return std::string(40, static_cast<char>('a' + round % 8)); };
    if (thread == 0) memo.put(id, text());
    if (thread == 1 && round % 20 == 0) ++tuning::generation;
    EXPECT_EQ(memo.find_or(id, text), text());
  });
}

TEST(Races, NoChangeOfASettingIsLost) {
  on_threads([](int thread, int round) {
    if (thread == 0) {
      set_setting("score_budget", std::to_string(round + 1));
      EXPECT_EQ(settings_in_force().score_budget, round + 1);
    } else {
      set_setting("tuning_log", round % 2 == 0 ? "on" : "off");
    }
  });
}

}  // namespace
}  // namespace foveal
