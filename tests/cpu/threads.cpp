#ifdef __linux__
#include <sched.h>
#endif

#include <atomic>
#include <cstdlib>
#include <latch>
#include <thread>
#include <utility>

#include "core/support.hpp"
#include "cpu/thread_pool.hpp"
#include "platform/cpus.hpp"
#include "platform/files.hpp"

namespace foveal::verify {
namespace {

/// Enough work for several threads, with split keys.
const Case kLongDecode{.keys = 4000, .heads = 8, .kv_heads = 2, .d = 32};

/// Where there is no futex, as on Windows, a latch of GCC 12 can miss its wake-up.
void arrive_and_spin(std::latch& all) {
  all.count_down();
  while (!all.try_wait()) std::this_thread::yield();
}

class CpuThreads : public testing::Test {
 protected:
  void TearDown() override { set_num_threads(0); }

  /// Returns only if that many workers run at once.
  static void meet(int workers) {
    std::latch all(workers);
    cpu::pool_of({}).run(workers, [&](int) { arrive_and_spin(all); });
  }
};

/// Runs the workers on the calling thread, last first.
struct BackwardPool : ThreadPool {
  int workers_run = 0;

  [[nodiscard]] int size() const override { return 5; }
  void run(int workers, const std::function<void(int)>& work) override {
    workers_run += workers;
    while (workers > 0) work(--workers);
  }
};

TEST_F(CpuThreads, EachWorkerRunsOnce) {
  set_num_threads(3);
  for (int workers = 0; workers <= 9; ++workers) {
    std::vector<std::atomic<int>> runs(workers);
    cpu::pool_of({}).run(workers, [&](int worker) { ++runs[worker]; });
    for (const auto& count : runs) EXPECT_EQ(count, 1);
  }
}

TEST_F(CpuThreads, ThreadsPersistBetweenCalls) {
  const Child child([] {
    set_num_threads(3);
    std::atomic<int> threads = 0;
    for (int call = 0; call < 20; ++call) {
      std::latch all(3);
      cpu::pool_of({}).run(3, [&](int) {
        thread_local bool has_worked = false;
        if (!std::exchange(has_worked, true)) ++threads;
        arrive_and_spin(all);
      });
    }
    return threads == 3;
  });
  EXPECT_TRUE(child.succeeds());
}

TEST_F(CpuThreads, ACallersPoolReplacesTheBuiltInOne) {
  BackwardPool pool;
  EXPECT_EQ(faults_of(Sample(kLongDecode), {.threads = &pool}), "");
  EXPECT_GT(pool.workers_run, 1);
  EXPECT_LE(pool.workers_run, pool.size());
}

TEST_F(CpuThreads, ATinyCallWakesNoThread) {
  BackwardPool pool;
  EXPECT_EQ(faults_of(Sample({.keys = 16, .heads = 2}), {.threads = &pool}), "");
  EXPECT_EQ(pool.workers_run, 0);
}

TEST_F(CpuThreads, ManyCallersShareThePoolWhileItIsResized) {
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([caller] {
      const Sample sample(kLongDecode);
      for (int call = 0; call < 3; ++call) {
        set_num_threads(1 + (caller + call) % 4);
        EXPECT_EQ(faults_of(sample), "");
      }
    });
  }
}

TEST_F(CpuThreads, BatchInvariantBitsIgnoreTheThreadCount) {
  Case c = kLongDecode;
  c.batch_invariant = true;
  const Sample sample(c);
  const Placement placed(sample.memory, {});
  std::vector<Results> results;
  for (const int threads : {1, 2, 7}) {
    set_num_threads(threads);
    attention(placed(sample.call));
    results.push_back(placed.collect(sample.call));
  }
  EXPECT_TRUE(results[0] == results[1] && results[0] == results[2]);
}

TEST_F(CpuThreads, ACallLeavesTheCallersSubnormalsAlone) {
  EXPECT_EQ(faults_of(Sample({.queries = 20, .keys = 200})), "");
  const volatile float smallest_normal = std::numeric_limits<float>::min();
  EXPECT_GT(smallest_normal / 4, 0);
}

TEST_F(CpuThreads, AForkedChildStartsItsOwnThreads) {
  set_num_threads(3);
  meet(3);
  const Child child([] {
    meet(3);
    return num_threads() == 3 && faults_of(Sample(kLongDecode)).empty();
  });
  EXPECT_TRUE(child.succeeds());
}

#ifdef __linux__
TEST_F(CpuThreads, TheDefaultFollowsAffinityUnlessTheSettingIsGiven) {
  const Child child([] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    unsetenv("FOVEAL_NUM_THREADS");
    if (sched_setaffinity(0, sizeof(one), &one) != 0 || num_threads() != 1) return false;
    setenv("FOVEAL_NUM_THREADS", " 6 ", 1);
    set_num_threads(0);
    return num_threads() == 6;
  });
  EXPECT_TRUE(child.succeeds());
}
#endif

TEST_F(CpuThreads, OpenMpsSettingLimitsTheDefault) {
  const Child child([] {
    unsetenv("FOVEAL_NUM_THREADS");
    const auto threads_under = [](const char* setting) {
      setenv("OMP_NUM_THREADS", setting, 1);
      set_num_threads(0);
      return num_threads();
    };
    const int all = platform::usable_cpus();
    if (threads_under("1") != 1 || threads_under(" 1,4") != 1) return false;
    if (threads_under("1000") != all || threads_under("many") != all) return false;
    setenv("FOVEAL_NUM_THREADS", "3", 1);
    return threads_under("1") == 3;
  });
  EXPECT_TRUE(child.succeeds());
}

#ifdef __linux__
/// A folder that stands for both /proc/self and /sys/fs/cgroup.
class CpuQuota : public WithCacheDir {
 protected:
  void write(const std::string& file, const std::string& text) {
    write_atomically(folder_ / file, text);
  }
  /// As the kernel does, it writes the space in the folder's name in octal.
  void mount(const std::string& root, const std::string& kind) {
    std::string folder = (folder_ / "tree").string();
    folder.replace(folder.rfind(' '), 1, "\\040");
    write("mountinfo", "1 0 8:1 / / rw - ext4 /dev/sda rw\n2 1 0:9 " + root + " " + folder +
                           " rw shared:4 - " + kind + "\n");
  }
  std::optional<double> quota() { return platform::cpu_quota(folder_); }
};

TEST_F(CpuQuota, InVersionTwoIsTheLeastOfAGroupAndThoseAboveIt) {
  EXPECT_EQ(quota(), std::nullopt);
  mount("/", "cgroup2 cgroup2 rw");
  write("cgroup", "0::/pod/task\n");
  write("tree/pod/task/cpu.max", "max 100000\n");
  EXPECT_EQ(quota(), std::nullopt);
  write("tree/pod/cpu.max", "250000 100000\n");
  write("tree/cpu.max", "800000 100000\n");
  EXPECT_EQ(quota(), 2.5);
  write("tree/pod/task/cpu.max", "25000 50000\n");
  EXPECT_EQ(quota(), 0.5);
}

TEST_F(CpuQuota, InVersionOneIsFoundInAContainersOwnPartOfTheTree) {
  mount("/docker/1f", "cgroup cgroup rw,cpu,cpuacct");
  write("cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/1f\n0::/\n");
  write("tree/cpu.cfs_period_us", "100000\n");
  write("tree/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(quota(), std::nullopt);
  write("tree/cpu.cfs_quota_us", "300000\n");
  EXPECT_EQ(quota(), 3);
  mount("/docker/1f", "cgroup cgroup rw,cpuset");
  EXPECT_EQ(quota(), std::nullopt);
}
#endif

TEST_F(CpuThreads, BadCountsAreRefused) {
  EXPECT_THAT(error_from([] { set_num_threads(-1); }), HasSubstr("thread count is -1"));
  for (const char* setting : {"0", "two", "2.5", "99999999999"}) {
    const Child child([&] {
      setenv("FOVEAL_NUM_THREADS", setting, 1);
      return testing::Value(error_from([] { num_threads(); }), HasSubstr(setting));
    });
    EXPECT_TRUE(child.succeeds()) << setting;
  }
}

}  // namespace
}  // namespace foveal::verify
