// How a call's work is shared out, so that the threads end together.
#include <atomic>
#include <map>
#include <tuple>

#include "conformance/suite.hpp"
#include "core/support.hpp"
#include "core/validate.hpp"
#include "cpu/backend.hpp"
#include "cpu/task_feed.hpp"

namespace foveal::verify {
namespace {

class CpuTasks : public testing::Test {
 protected:
  void SetUp() override { set_num_threads(2); }
  void TearDown() override { set_num_threads(0); }

  static void check_each_route(const Case& c) {
    const Sample sample(c);
    for (const Route& route : cpu::backend().routes()) {
      if (route.unavailable({})) continue;
      EXPECT_EQ(try_route(route, {}, sample).failure, "") << route.name;
    }
  }
};

/// How often each sequence, query and key head is given to workers that peek at every other turn.
std::map<std::tuple<int, int, int>, int> count_rows(const cpu::TaskList& tasks, int grain) {
  constexpr int kWorkers = 3;
  std::atomic<int64_t> claimed = 0;
  std::vector<cpu::TaskFeed> feeds(kWorkers, {tasks, claimed, grain, kWorkers, nullptr});
  std::map<std::tuple<int, int, int>, int> counts;
  for (int turn = 0; turn < kWorkers * tasks.size(); ++turn) {
    cpu::TaskFeed& feed = feeds[turn % kWorkers];
    const std::optional<cpu::Task> task = feed.take();
    if (!task) continue;
    if (turn % 2 == 0) feed.peek();
    EXPECT_GT(task->queries.count, 0);
    for (int i = 0; i < task->queries.count; ++i) {
      ++counts[{task->sequence.index, task->queries.first + i, task->kv_heads.first}];
    }
  }
  return counts;
}

TEST_F(CpuTasks, EachRowIsInOneTask) {
  const Sample sample({.batch = 5,
                       .queries = 40,
                       .heads = 2,
                       .kv_heads = 2,
                       .packed_q = true,
                       .q_lengths = {40, 0, 17, 9, 1}});
  const Problem problem = validate(sample.call);
  for (const int tail_row_blocks : {0, 1, 5, 100}) {
    int first_blocks[6];
    for (const int grain : {1, 3}) {
      const cpu::TaskList tasks(
          problem,
          {.queries = 16, .tail_row_blocks = tail_row_blocks, .is_longest_first = grain == 3},
          first_blocks);
      const auto counts = count_rows(tasks, grain);
      EXPECT_EQ(counts.size(), 2 * (40 + 17 + 9 + 1));
      for (const auto& [row, count] : counts) EXPECT_EQ(count, 1);
    }
  }
}

TEST_F(CpuTasks, TheLastTasksOfAPromptAreCutIntoPieces) {
  check_each_route({.queries = 301,
                    .keys = 333,
                    .heads = 4,
                    .kv_heads = 4,
                    .dtype = DType::bf16,
                    .causal = true});
}

TEST_F(CpuTasks, SingleTokensShareThePromptsLongTiles) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    check_each_route({.batch = 3,
                      .queries = 150,
                      .keys = 700,
                      .heads = 2,
                      .dtype = dtype,
                      .packed_q = true,
                      .q_lengths = {1, 150, 2},
                      .cache = Cache::paged,
                      .k_lengths = {700, 513, 391},
                      .window = Window{600, 0},
                      .bias = "bhqk"});
  }
}

TEST_F(CpuTasks, TaperingSplitsCoverAnyLength) {
  for (const int length : {129, 1024, 1025, 1400, 4000}) {
    check_each_route(
        {.keys = 4000, .heads = 8, .cache = Cache::partial, .k_lengths = {length}, .rising = true});
  }
}

}  // namespace
}  // namespace foveal::verify
