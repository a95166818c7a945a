// The tests for overlap, against a list of every byte.
#include "core/footprint.hpp"

#include <set>

#include "core/support.hpp"

namespace foveal::verify {
namespace {

std::array<std::byte, 4096> buffer;

Tensor random_view(Random& random) {
  Tensor t{.data = &buffer[2048 + random.between(-12, 12)],
           .dtype = random.pick({DType::boolean, DType::f16, DType::f32}),
           .rank = random.between(0, 4)};
  for (int axis = 0; axis < t.rank; ++axis) {
    t.shape[axis] = random.chance(0.02F) ? 0 : random.between(1, 3);
    t.strides[axis] = random.pick({0, 1, 1, 2, 3, 4, 8, 12, 16, 32}) * random.pick({1, 1, -1});
  }
  return t;
}

std::set<const std::byte*> bytes_of(const Tensor& t) {
  std::set<const std::byte*> bytes;
  for_each_index(t, [&](const Index& at) {
    for (int i = 0; i < stride_bytes(t.dtype); ++i) bytes.insert(address_of(t, at) + i);
  });
  return bytes;
}

TEST(Footprint, NoOverlapIsMissed) {
  Random random(1);
  int interleaved = 0;
  for (int round = 0; round < 20'000; ++round) {
    const Tensor a = random_view(random);
    const Tensor b = random_view(random);
    if (may_overlap(a, b)) continue;
    const std::set first = bytes_of(a);
    const std::set second = bytes_of(b);
    for (const std::byte* byte : first) ASSERT_FALSE(second.contains(byte)) << "round " << round;
    if (first.empty() || second.empty()) continue;
    if (*first.begin() < *second.rbegin() && *second.begin() < *first.rbegin()) ++interleaved;
  }
  EXPECT_GT(interleaved, 1000);
}

TEST(Footprint, ExtentsAreTightAndNoAliasIsMissed) {
  Random random(2);
  for (int round = 0; round < 5000; ++round) {
    const Tensor t = random_view(random);
    const std::set bytes = bytes_of(t);
    if (bytes.empty()) continue;
    const auto* data = static_cast<const std::byte*>(t.data);
    ASSERT_EQ(extent_of(t).begin, *bytes.begin() - data) << "round " << round;
    ASSERT_EQ(extent_of(t).end, *bytes.rbegin() + 1 - data) << "round " << round;
    const bool is_distinct = std::ssize(bytes) == t.elements() * stride_bytes(t.dtype);
    ASSERT_TRUE(is_distinct || may_alias_itself(t)) << "round " << round;
  }
}

TEST(Footprint, SlicesOfOneArrayAreApart) {
  Memory memory;
  for (const Layout layout : {Layout::contiguous, Layout::transposed, Layout::padded, Layout::odd,
                              Layout::spread, Layout::reversed}) {
    const Tensor all = memory.input(DType::f16, {4, 4, 4, 4}, layout);
    EXPECT_FALSE(may_alias_itself(all));
    for (int axis = 0; axis < 4; ++axis) {
      EXPECT_FALSE(may_overlap(slice(all, axis, 0, 1), slice(all, axis, 1, 3))) << axis;
      EXPECT_TRUE(may_overlap(slice(all, axis, 0, 2), slice(all, axis, 1, 3))) << axis;
    }
  }
}

}  // namespace
}  // namespace foveal::verify
