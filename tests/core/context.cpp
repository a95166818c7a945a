// Threads, fork and memory, as a caller of the public API meets them.
#include <sys/resource.h>

#include <atomic>
#include <thread>

#include "conformance/suite.hpp"
#include "core/support.hpp"
#include "dispatch/staging.hpp"

namespace foveal::verify {
namespace {

/// Enough work for several threads, and split keys.
const Case kLong{.queries = 4, .keys = 3000, .heads = 8, .kv_heads = 2};

/// Claims so many threads that their scratch memory comes to gigabytes.
struct HugePool : ThreadPool {
  [[nodiscard]] int size() const override { return 1024; }
  void run(int /*workers*/, const std::function<void(int)>& /*work*/) override {
    ADD_FAILURE() << "ran without its memory";
  }
};

class Calls : public testing::Test {
 protected:
  void SetUp() override { set_num_threads(4); }
  void TearDown() override { set_num_threads(0); }

  /// In memory of its own, so that any thread may call it.
  [[nodiscard]] Results results(const Context& context = {}) const {
    const Placement placed(sample_.memory, {});
    attention(placed(sample_.call), context);
    return placed.collect(sample_.call);
  }

  const Sample sample_{kLong};
};

TEST_F(Calls, FromManyThreadsGiveTheSameBits) {
  const Results wanted = results();
  std::vector<std::thread> callers(6);
  for (std::thread& caller : callers) {
    caller = std::thread([&] {
      for (int round = 0; round < 5; ++round) EXPECT_TRUE(results() == wanted);
    });
  }
  for (std::thread& caller : callers) caller.join();
}

TEST_F(Calls, WorkAfterAForkInTheMiddleOfAnother) {
  if (FOVEAL_SANITIZE) GTEST_SKIP() << "ASan's allocator can stay locked in the child";
  const Results wanted = results();
  std::atomic<bool> done = false;
  std::thread busy([&] {
    while (!done) EXPECT_TRUE(results() == wanted);
  });
  for (int round = 0; round < 10; ++round) {
    EXPECT_TRUE(Child([&] { return results() == wanted && num_threads() == 4; }).succeeds());
  }
  done = true;
  busy.join();
}

TEST_F(Calls, TakeAWorkspaceOfAnyAlignmentAndAskForNoOther) {
  const size_t bytes = workspace_bytes(sample_.call);
  const auto never = [](size_t) -> void* { throw std::logic_error("allocated"); };
  for (const size_t offset : {0, 1, 255}) {
    const Buffer memory = allocate_exactly(offset + bytes, {}, {});
    const std::span workspace(memory.get() + offset, bytes);
    EXPECT_TRUE(results({.workspace = workspace, .allocate = never}) == results());
    EXPECT_THAT(error_from([&] { attention(sample_.call, {.workspace = workspace.subspan(1)}); }),
                HasSubstr("expected at least " + std::to_string(bytes)));
  }
}

TEST_F(Calls, AskTheAllocatorOnce) {
  std::vector<std::vector<std::byte>> given;
  const auto allocate = [&](size_t bytes) { return given.emplace_back(bytes).data(); };
  EXPECT_TRUE(results({.allocate = allocate}) == results());
  ASSERT_EQ(given.size(), 1U);
  EXPECT_EQ(given[0].size(), workspace_bytes(sample_.call));
}

TEST_F(Calls, WriteNothingWhenTheAllocatorFails) {
  const Placement placed(sample_.memory, {});
  const Results poison = placed.collect(sample_.call);
  const Context empty{.allocate = [](size_t) { return nullptr; }};
  EXPECT_THAT(error_from([&] { attention(placed(sample_.call), empty); }, ErrorKind::out_of_memory),
              HasSubstr("no workspace"));
  EXPECT_TRUE(placed.collect(sample_.call) == poison);
}

TEST_F(Calls, SurviveALimitOnTheAddressSpace) {
  if (FOVEAL_SANITIZE) GTEST_SKIP() << "ASan needs terabytes of address space";
  Sample wide({.queries = 1024, .keys = 1024, .d = 1024});
  wide.call.route = "cpu.prefill";
  HugePool pool;
  rlimit before{};
  getrlimit(RLIMIT_AS, &before);
  rlimit limit{workspace_bytes(wide.call, {.threads = &pool}), before.rlim_max};
  setrlimit(RLIMIT_AS, &limit);
  getrlimit(RLIMIT_AS, &limit);
  if (limit.rlim_cur == before.rlim_cur) GTEST_SKIP() << "this system ignores the limit";
  const std::string error =
      error_from([&] { attention(wide.call, {.threads = &pool}); }, ErrorKind::out_of_memory);
  setrlimit(RLIMIT_AS, &before);
  EXPECT_THAT(error, HasSubstr("cannot allocate"));
  EXPECT_EQ(faults_of(sample_), "");
}

TEST_F(Calls, NeedMemoryThatGrowsAtMostLinearly) {
  const auto bytes_at = [&](int64_t tokens) {
    const Tensor x = Tensor::contiguous(this, DType::f16, {1, tokens, 8, 128});
    return workspace_bytes({.q = x, .k = x, .v = x, .causal = true});
  };
  EXPECT_LE(bytes_at(40'000), 10 * bytes_at(4000));
}

TEST_F(Calls, NeedTheSameWorkspaceAsACacheFills) {
  for (const int queries : {1, 200}) {
    const auto bytes_at = [&](int keys) {
      const Sample sample({.queries = queries,
                           .keys = 2000,
                           .heads = 4,
                           .cache = Cache::partial,
                           .k_lengths = {keys}});
      return workspace_bytes(sample.call);
    };
    EXPECT_EQ(bytes_at(1), bytes_at(2000));
  }
}

/// The host stands in for the GPU.
TEST(Staging, CarriesEveryLayoutThereAndBack) {
  const Context context;
  for (int seed = 0; seed < scaled(100); ++seed) {
    const Sample sample(draw_case(seed));
    const Placement placed(sample.memory, {});
    const Call host = placed(sample.call);
    attention(host);
    const Results wanted = placed.collect(sample.call);
    Staging staging({}, context);
    const Call staged = staging.stage(host);
    attention(staged);
    staging.download(*staged.out, *host.out);
    if (host.lse) staging.download(*staged.lse, *host.lse);
    ASSERT_TRUE(placed.collect(sample.call) == wanted) << describe(sample.spec);
  }
}

}  // namespace
}  // namespace foveal::verify
