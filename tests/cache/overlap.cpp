// Two tokens in one slot are an error on every back end, however far apart they are listed.
#include <map>
#include <numeric>

#include "cache/support.hpp"

namespace foveal::verify {
namespace {

using enum DType;

struct PagedStep {
  int page_size = 1;
  std::vector<int> lengths{};
  std::vector<int> added{};
  /// A row for each sequence, all of one width.
  std::vector<std::vector<int>> table{};

  /// Every entry has a page of its own.
  void give_pages() {
    int longest = 1;
    for (size_t n = 0; n < lengths.size(); ++n) longest = std::max(longest, lengths[n] + added[n]);
    const int width = ceil_div(longest, page_size);
    for (size_t n = 0; n < lengths.size(); ++n) {
      table.emplace_back(width);
      std::iota(table[n].begin(), table[n].end(), static_cast<int>(n) * width);
    }
  }

  /// Counts the tokens of each slot.
  [[nodiscard]] bool loses_a_token() const {
    std::map<int, int> tokens;
    std::vector<int> written;
    for (size_t n = 0; n < lengths.size(); ++n) {
      for (int at = 0; at < lengths[n] + added[n]; ++at) {
        const int slot = table[n][at / page_size] * page_size + at % page_size;
        ++tokens[slot];
        if (at >= lengths[n]) written.push_back(slot);
      }
    }
    return std::ranges::any_of(written, [&](int slot) { return tokens[slot] > 1; });
  }

  /// CUDA has one kernel for f16 and another for f32.
  [[nodiscard]] std::string complaint_on(Device device, DType dtype) const {
    Memory memory;
    const auto batch = std::ssize(table);
    const auto width = std::ssize(table[0]);
    std::vector<int> offsets{0};
    std::partial_sum(added.begin(), added.end(), std::back_inserter(offsets));
    const Append call{.k_cache = {memory.output(dtype, {batch * width, page_size, 1, 16})},
                      .k = memory.input(dtype, {offsets.back() + 1, 1, 16}),
                      .kv_lengths = memory.integers(lengths),
                      .page_table = memory.input(i32, {batch, width}),
                      .q_offsets = memory.integers(offsets)};
    fill(call.k, 1);
    fill(*call.page_table, [&](const Index& at) { return table[at[0]][at[1]]; });
    return complaint_of([&] { append_there(Placement(memory, device), call); });
  }
};

TEST_P(Caches, AppendFindsASharedPageAtAnyDistance) {
  struct Entry {
    int sequence;
    int index;
  };
  // Sequence 0 writes into its entries 1100 to 1400, and sequence 2 into its entry 3.
  constexpr std::pair<Entry, Entry> kShared[] = {{{0, 0}, {0, 1100}},
                                                 {{0, 1101}, {0, 1399}},
                                                 {{0, 1250}, {1, 1}},
                                                 {{0, 1400}, {2, 3}},
                                                 {{0, 7}, {2, 3}}};
  PagedStep step{.page_size = 2, .lengths = {2201, 4, 6}, .added = {600, 0, 1}};
  step.give_pages();
  step.table[1][0] = step.table[2][0] = step.table[0][0];
  for (const DType dtype : {f16, f32}) {
    EXPECT_EQ(step.complaint_on(device(), dtype), "");
    for (const auto& [a, b] : kShared) {
      PagedStep wrong = step;
      wrong.table[a.sequence][a.index] = wrong.table[b.sequence][b.index];
      EXPECT_THAT(wrong.complaint_on(device(), dtype), HasSubstr("page_table")) << a.index;
    }
  }
}

TEST_P(Caches, AppendComplainsExactlyWhenATokenWouldBeLost) {
  std::array<int, 2> outcomes{};
  for (int seed = 0; seed < std::max(scaled(400), 60); ++seed) {
    Random random(seed);
    PagedStep step{.page_size = random.pick({1, 3, 4})};
    const int batch = seed % 20 == 0 ? 150 : random.between(1, 5);
    for (int n = 0; n < batch; ++n) {
      step.lengths.push_back(random.between(0, 7));
      step.added.push_back(random.between(0, 4));
    }
    step.give_pages();
    const auto any_entry = [&]() -> int& {
      std::vector<int>& row = step.table[random.between(0, batch - 1)];
      return row[random.between(0, static_cast<int>(row.size()) - 1)];
    };
    for (int shared = 0; shared < 2; ++shared) {
      const int page = any_entry();
      any_entry() = page;
    }
    const bool is_wrong = step.loses_a_token();
    ++outcomes[is_wrong];
    ASSERT_EQ(!step.complaint_on(device(), random.pick({f16, f32})).empty(), is_wrong) << seed;
  }
  EXPECT_THAT(outcomes, testing::Each(testing::Ge(10)));
}

TEST_P(Caches, AppendFindsARepeatedSlotAtAnyDistance) {
  if (device().kind == DeviceKind::webgpu) GTEST_SKIP() << "it appends by kv_lengths only";
  constexpr int kTokens = 1100;
  const auto complaint = [](DType dtype, int first, int second) {
    std::vector<int> slots(kTokens);
    for (int n = 0; n < kTokens; ++n) slots[n] = n % 9 == 5 ? -1 : n * 7 % kTokens;
    slots[second] = slots[first];
    Memory memory;
    const Append call{.k_cache = {memory.output(dtype, {kTokens / 4, 4, 1, 16})},
                      .k = memory.input(dtype, {kTokens, 1, 16}),
                      .slots = memory.integers(slots)};
    fill(call.k, 1);
    return complaint_of([&] { append_there(Placement(memory, device()), call); });
  };
  for (const DType dtype : {f16, f32}) {
    EXPECT_EQ(complaint(dtype, 0, 0), "");
    for (const auto& [first, second] : {std::pair{0, kTokens - 1}, {255, 256}, {1090, 1098}}) {
      EXPECT_THAT(complaint(dtype, first, second), HasSubstr("slots")) << first;
    }
  }
}

}  // namespace
}  // namespace foveal::verify
