#include "cpu/unfused_scores.hpp"

#include <gmock/gmock.h>

#include "verify/sample.hpp"

namespace foveal::verify {
namespace {

TEST(CpuScores, ABiasOfMinusInfinityHidesANanKey) {
  const Sample sample({.keys = 3, .dtype = DType::f32, .bias = "k"});
  fill(sample.call.k, [](const Index& at) { return at[1] == 1 ? std::nanf("") : 0; });
  fill(*sample.call.bias, [](const Index& at) { return at[0] == 1 ? -kInfinity : 0; });
  std::array<float, 3> scores{};
  const Tensor out = Tensor::contiguous(scores.data(), DType::f32, {1, 1, 1, 3});
  cpu::write_scores(sample.call, {}, out, {});
  EXPECT_THAT(scores, testing::ElementsAre(0, -kInfinity, 0));
  cpu::write_scores(sample.call, {.is_normalized = true}, out, {});
  EXPECT_THAT(scores, testing::ElementsAre(0.5, 0, 0.5));
}

}  // namespace
}  // namespace foveal::verify
