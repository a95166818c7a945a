#include "cpu/thread_pool.hpp"

#include <algorithm>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <sstream>
#include <system_error>
#include <thread>
#include <vector>

#include "core/fail.hpp"
#include "platform/cpus.hpp"
#include "platform/environment.hpp"
#include "platform/fork.hpp"

namespace foveal::cpu {
namespace {

constexpr double kSecondsWorthAThread = 12e-6;
/// A thread stays awake this long, which carries it from one layer's call to the next.
constexpr std::chrono::microseconds kSpinTime{100};

/// The first count in OpenMP's list. A value that is none is OpenMP's to complain of.
int openmp_limit() {
  int count = 0;
  std::istringstream(platform::variable("OMP_NUM_THREADS")) >> count;
  return count < 1 ? kMaxThreads : std::min(count, kMaxThreads);
}

int default_size() {
  const std::string setting = platform::variable("FOVEAL_NUM_THREADS");
  if (setting.empty()) return std::min(platform::usable_cpus(), openmp_limit());
  std::istringstream text(setting);
  int count = 0;
  std::string rest;
  if (!(text >> count) || text >> rest || count < 1 || count > kMaxThreads) {
    bad_value("FOVEAL_NUM_THREADS is '{}', expected a whole number from 1 to {}", setting,
              kMaxThreads);
  }
  return count;
}

/// Helpers start on demand and serve any number of callers. A caller works on its own job too, so
/// a job finishes even when every helper is busy or none could be started.
class BuiltInPool final : public ThreadPool {
 public:
  static BuiltInPool& instance() {
    // Never destroyed: other threads may still be in a call when the process exits.
    alignas(BuiltInPool) static std::byte storage[sizeof(BuiltInPool)];
    static BuiltInPool* const pool = [] {
      // A child has no helpers, and the lock may belong to a thread that it lacks.
      platform::after_fork_in_child([] { new (storage) BuiltInPool(pool->requested_); });
      return new (storage) BuiltInPool(0);
    }();
    return *pool;
  }

  [[nodiscard]] int size() const override {
    if (const int requested = requested_) return requested;
    int size = default_;
    if (size == 0) default_ = size = default_size();
    return size;
  }

  void resize(int count) {
    const std::lock_guard lock(mutex_);
    requested_ = count;
    default_ = 0;
    helpers_wanted_ = 0;
    posted_.notify_all();
  }

  void run(int workers, const std::function<void(int)>& work) override {
    if (workers < 1) return;
    Job job{&work, workers, 0, workers, platform::current_cpu()};
    const int helpers = std::min(workers, size()) - 1;
    std::unique_lock lock(mutex_);
    start_helpers(helpers);
    jobs_.push_back(&job);
    has_jobs_ = true;
    ++jobs_running_;
    for (int woken = 0; woken < helpers; ++woken) posted_.notify_one();
    while (job.claimed < job.workers) take_turn(job, /*is_helper=*/false, lock);

    const auto finished = [&] { return job.unfinished == 0; };
    lock.unlock();
    spin_until(finished, kWaitTime);
    if (finished()) return;
    lock.lock();
    finished_.wait(lock, finished);
  }

 private:
  struct Job {
    const std::function<void(int)>* work;
    int workers;
    int claimed;
    std::atomic<int> unfinished;
    int callers_cpu;
  };

  explicit BuiltInPool(int requested) : requested_(requested) {}

  void start_helpers(int count) {
    helpers_wanted_ = std::max(helpers_wanted_, count);
    try {
      for (; helpers_ < helpers_wanted_; ++helpers_) std::thread([this] { help(); }).detach();
    } catch (const std::system_error&) {
      helpers_wanted_ = helpers_;
    }
  }

  /// Runs the job's next worker. The job may be gone afterwards, unless it is the caller's own.
  void take_turn(Job& job, bool is_helper, std::unique_lock<std::mutex>& lock) {
    const int worker = job.claimed++;
    if (job.claimed == job.workers) std::erase(jobs_, &job);
    has_jobs_ = !jobs_.empty();
    lock.unlock();
    // With no CPU idle, Linux may wake a helper on the caller's, and leave both there for the call.
    if (is_helper) platform::move_away_from(job.callers_cpu);
    (*job.work)(worker);
    lock.lock();
    if (--job.unfinished > 0) return;
    --jobs_running_;
    finished_.notify_all();
  }

  void help() {
    std::unique_lock lock(mutex_);
    const auto surplus = [&] { return helpers_ > helpers_wanted_; };
    while (!surplus()) {
      if (has_jobs_) {
        take_turn(*jobs_.front(), /*is_helper=*/true, lock);
        continue;
      }
      lock.unlock();
      spin_until([&] { return has_jobs_ || jobs_running_ == 0; }, kWaitTime);
      spin_until([&] { return has_jobs_.load(); }, kSpinTime);
      lock.lock();
      posted_.wait(lock, [&] { return has_jobs_ || surplus(); });
    }
    --helpers_;
  }

  std::atomic<int> requested_;
  mutable std::atomic<int> default_ = 0;

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  std::vector<Job*> jobs_;  ///< Those with a worker left to claim.
  std::atomic<bool> has_jobs_ = false;
  std::atomic<int> jobs_running_ = 0;
  int helpers_ = 0;
  int helpers_wanted_ = 0;
};

}  // namespace

ThreadPool& pool_of(const Context& context) {
  return context.threads != nullptr ? *context.threads : BuiltInPool::instance();
}

int threads_worth(double seconds, int available) {
  const double most = std::clamp(available, 1, kMaxThreads);
  return static_cast<int>(std::clamp(seconds / kSecondsWorthAThread, 1.0, most));
}

void run_workers(ThreadPool& pool, int workers, const std::function<void(int)>& work) {
  // Otherwise a result's bits could depend on which thread computed it.
  std::fenv_t callers;
  std::fegetenv(&callers);
  pool.run(workers, [&](int worker) {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&callers);
    work(worker);
    std::fesetenv(&own);
  });
}

}  // namespace foveal::cpu

namespace foveal {

void set_num_threads(int count) {
  if (count < 0 || count > cpu::kMaxThreads) {
    bad_value("the thread count is {}, expected 1 to {}, or 0 for the default", count,
              cpu::kMaxThreads);
  }
  cpu::BuiltInPool::instance().resize(count);
}

int num_threads() { return cpu::BuiltInPool::instance().size(); }

}  // namespace foveal
