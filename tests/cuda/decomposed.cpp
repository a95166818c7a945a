// The decomposed route at sizes that only a GPU reaches, and the tuner on a GPU.
#include <cuda_runtime_api.h>

#include "core/support.hpp"

namespace foveal::verify {
namespace {

constexpr Device kGpu{DeviceKind::cuda, 0};

class CudaDecomposed : public WithCacheDir {
 protected:
  void SetUp() override {
    WithCacheDir::SetUp();
    if (const Refusal reason = route_.unavailable(kGpu)) GTEST_SKIP() << *reason;
  }
  void TearDown() override {
    set_settings({});
    clear_tuning();
    WithCacheDir::TearDown();
  }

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

TEST_F(CudaDecomposed, ACaptureIsNeverTuned) {
  clear_tuning();
  const Sample sample({.queries = 512, .keys = 512, .heads = 4, .d = 128});
  cudaStream_t stream = nullptr;
  ASSERT_EQ(cudaStreamCreate(&stream), cudaSuccess);
  const Context context{.stream = stream};
  const Placement placed(sample.memory, kGpu, context);
  Call call = placed(sample.call);
  call.route = route_.name;
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  attention(call, context);
  EXPECT_THAT(error_from([&] { tune(call, context); }), HasSubstr("capturing"));
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  cudaGraphDestroy(graph);
  EXPECT_FALSE(std::filesystem::exists(folder_));
  attention(call, context);
  EXPECT_FALSE(std::filesystem::is_empty(folder_ / "tuning/gemms"));
}

TEST_F(CudaDecomposed, TuneFindsEveryCandidateRightAndItsWinnerIsRun) {
  for (const Case& c : typical_cases()) {
    const Sample sample(c);
    const Placement placed(sample.memory, kGpu);
    const Call call = placed(sample.call);
    if (explain(call).route.empty()) continue;
    const Results untouched = placed.collect(sample.call);
    const Tuning tuning = tune(call, {}, {.time_limit = 1000});
    for (const Candidate& each : tuning.candidates) EXPECT_EQ(each.skipped, "") << each.route;
    EXPECT_TRUE(placed.collect(sample.call) == untouched) << describe(c);
    EXPECT_EQ(explain(call).route, tuning.candidates[tuning.winner].route);
    attention(call);
    EXPECT_EQ(Judge(sample.call)(placed.collect(sample.call)).failure, "") << describe(c);
  }
}

}  // namespace
}  // namespace foveal::verify
