// The decomposed route at sizes that only a GPU reaches.
#include "core/support.hpp"
#include "core/validate.hpp"

namespace foveal::check {
namespace {

constexpr Device kGpu{DeviceKind::cuda, 0};

class CudaDecomposed : public testing::Test {
 protected:
  void SetUp() override {
    if (const Refusal reason = route_.unavailable(kGpu)) GTEST_SKIP() << *reason;
  }
  void TearDown() override { set_settings(before_); }

  /// Returns the mean error of the sampled rows, as a share of the contract's bound.
  double expect_right(const Sample& sample, const Judge& judge) const {
    const Placement placed(sample.memory, kGpu);
    Call call = placed(sample.call);
    call.route = route_.name;
    attention(call);
    const Finding finding = judge(placed.collect(sample.call));
    EXPECT_EQ(finding.failure, "") << describe(sample.spec);
    return finding.error;
  }

  const Route& route_ = *find_route("cuda.decomposed").second;
  Settings before_ = settings();
};

/// bf16's bound leaves room for the rounding of f16 scores.
TEST_F(CudaDecomposed, SixteenThousandTokensWithBothScoreTypes) {
  const Sample sample({.queries = 16'384,
                       .keys = 16'384,
                       .heads = 4,
                       .kv_heads = 2,
                       .d = 256,
                       .dtype = DType::bf16,
                       .causal = true});
  const Judge judge(sample.call, int64_t{1} << 29);
  for (const bool f16_scores : {false, true}) {
    for (const int64_t budget : {int64_t{2} << 30, int64_t{24} << 20}) {
      set_settings({.score_budget = budget, .f16_scores = f16_scores});
      std::printf("             f%d scores in %4d MiB: %.2f of the tolerance\n",
                  f16_scores ? 16 : 32, static_cast<int>(budget >> 20),
                  expect_right(sample, judge));
    }
  }
}

/// They outgrow a block's registers, so weights are written while products are still being read.
TEST_F(CudaDecomposed, VeryLongRows) {
  for (const DType dtype : {DType::f16, DType::bf16, DType::f32}) {
    for (const bool alibi : {false, true}) {
      const Sample sample(
          {.queries = 9, .keys = 150'001, .heads = 2, .d = 32, .dtype = dtype, .alibi = alibi});
      expect_right(sample, Judge(sample.call));
    }
  }
}

}  // namespace
}  // namespace foveal::check
