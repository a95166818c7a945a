// The model catches what it claims to.
#include "shader/model.hpp"

#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <set>

#include "shader/amd_layouts.hpp"

namespace foveal::model {
namespace {

using testing::HasSubstr;

/// Empty if the kernel runs without a fault.
std::string fault_of(const std::function<void()>& kernel, std::vector<Region> regions = {}) try {
  run({.groups = 2, .threads = 64, .shared_bytes = 32, .regions = std::move(regions)}, kernel);
  return "";
} catch (const std::runtime_error& error) {
  return error.what();
}

TEST(Model, SharedMemoryStartsAsNanInEachGroup) {
  int nans = 0;
  run({.groups = 3, .threads = 32, .shared_bytes = 128}, [&] {
    float x = 0;
    char* own = current.shared + sizeof(x) * current.thread;
    std::memcpy(&x, own, sizeof(x));
    nans += std::isnan(x) ? 1 : 0;
    std::memset(own, 0, sizeof(x));
  });
  EXPECT_EQ(nans, 96);
}

TEST(Model, ChecksSharedMemory) {
  const auto reading = [](int offset) {
    return fault_of([=] { access(current.shared + offset, 4, false); });
  };
  EXPECT_EQ(reading(28), "");
  EXPECT_THAT(reading(32), HasSubstr("outside threadgroup memory"));
  EXPECT_THAT(reading(-4), HasSubstr("outside threadgroup memory"));
  EXPECT_THAT(reading(2), HasSubstr("misaligned"));
}

TEST(Model, ChecksDeviceMemory) {
  alignas(16) static std::array<unsigned char, 32> bytes;
  const auto begin = reinterpret_cast<std::uintptr_t>(bytes.data());
  const auto touching = [&](int offset, bool writes) {
    return fault_of([=] { access(&bytes[offset], 8, writes); }, {{begin, begin + 20, false}});
  };
  EXPECT_EQ(touching(8, false), "");
  EXPECT_THAT(touching(16, false), HasSubstr("a read outside"));
  EXPECT_THAT(touching(8, true), HasSubstr("a write outside"));
  EXPECT_THAT(touching(4, false), HasSubstr("misaligned"));
}

TEST(Model, CountsBytesAndBarriers) {
  alignas(4) static std::array<unsigned char, 4> word;
  const auto begin = reinterpret_cast<std::uintptr_t>(word.data());
  const Counts counts = run({.groups = 3, .threads = 64, .regions = {{begin, begin + 4}}}, [] {
    access(word.data(), 4, false);
    barrier(1);
    barrier(2);
  });
  EXPECT_EQ(counts.device_bytes, 3 * 64 * 4);
  EXPECT_EQ(counts.barriers, 3 * 2);
}

TEST(Model, RefusesDivergence) {
  const auto only = [](int threads, const std::function<void()>& step) {
    return fault_of([&] {
      if (current.thread < threads) step();
    });
  };
  EXPECT_THAT(only(32, [] { barrier(1); }), HasSubstr("waves of a threadgroup diverge"));
  EXPECT_THAT(only(5, [] { barrier(1); }), HasSubstr("lanes of a wave diverge"));
  EXPECT_THAT(only(5, [] { ballot(true, 1); }), HasSubstr("lanes of a wave diverge"));
  EXPECT_EQ(only(32, [] { ballot(true, 1); }), "");
  EXPECT_THAT(only(64, [] { barrier(1 + current.thread / 32); }), HasSubstr("in line 2"));
  EXPECT_THAT(only(64, [] { agree(current.lane); }), HasSubstr("differ in a matrix operation"));
  const auto multiply = [] {
    if (current.lane == 0) current.tape.emplace_back();
    replay();
  };
  EXPECT_EQ(only(32, multiply), "");
  EXPECT_THAT(only(5, multiply), HasSubstr("differ in a matrix operation"));
}

TEST(Model, ShufflesAndVotesInBothWaveSizes) {
  for (const int lanes : {32, 64}) {
    run({.threads = 128, .lanes = lanes}, [&] {
      EXPECT_EQ(shuffle(current.thread, current.lane ^ 17, 1), current.thread ^ 17);
      EXPECT_EQ(ballot(current.lane % 31 == 0, 2), lanes == 32 ? 0x80000001 : 0x4000000080000001);
    });
  }
}

TEST(Model, TheSeedDecidesTheOrderOfThreads) {
  const auto order_with = [](std::uint64_t seed) {
    std::vector<int> order;
    run({.threads = 128, .seed = seed}, [&] { order.push_back(current.thread); });
    return order;
  };
  EXPECT_EQ(order_with(1), order_with(1));
  std::set<int> first_threads;
  std::set<int> second_lanes;
  for (int seed = 0; seed < 32; ++seed) {
    first_threads.insert(order_with(seed)[0]);
    second_lanes.insert(order_with(seed)[1] % 32);
  }
  EXPECT_EQ(first_threads.size(), 4U);
  EXPECT_GT(second_lanes.size(), 4U);
}

/// AMD's calculator also states the inverse: for each element, its lane and its place there.
template <class L>
void expect_inverse(std::pair<int, int> (*of_term)(int), std::pair<int, int> (*of_row)(int)) {
  for (int k = 0; k < L::kDepth; ++k) EXPECT_EQ(L::term(of_term(k).first, of_term(k).second), k);
  for (int i = 0; i < 16; ++i) EXPECT_EQ(L::row(of_row(i).first, of_row(i).second), i);
}

TEST(Model, HasTheLaneLayoutsThatAmdStates) {
  using std::pair;
  expect_inverse<Rdna3>([](int k) { return pair(16, k); },
                        [](int i) { return pair(16 * i % 32, i / 2); });
  expect_inverse<Rdna4>(
      [](int k) { return pair(16 * (k / 4 % 2), 2 * (2 * (k / 8) + k / 2 % 2) + k % 2); },
      [](int i) { return pair(16 * (i / 8), i % 8); });
  const auto by_fours = [](int i) { return pair(16 * (i / 4), i % 4); };
  expect_inverse<Cdna3>(by_fours, by_fours);
  expect_inverse<Cdna3F32>([](int k) { return pair(16 * k, 0); }, by_fours);
}

}  // namespace
}  // namespace foveal::model
