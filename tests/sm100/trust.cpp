// A Blackwell's routes, on the Hopper that the model runs on: when the planner may take them.
#include <gmock/gmock.h>

#include <cstdlib>
#include <random>

#include "conformance/suite.hpp"
#include "cuda/runtime/runtime.hpp"
#include "foveal/doctor.hpp"

namespace foveal::verify {
namespace {

using testing::HasSubstr;
using testing::Not;

constexpr Device kGpu{DeviceKind::cuda, 0};

const std::map<std::string, Case> kCaseOfRoute{
    {"cuda.sm100.decode", {.keys = 50'000, .heads = 32, .kv_heads = 2, .d = 128}},
    {"cuda.sm100.prefill", {.queries = 2000, .keys = 2000, .heads = 16, .d = 128, .causal = true}},
    {"cuda.sm100.wide", {.queries = 500, .keys = 500, .heads = 16, .d = 512, .causal = true}}};

bool has_hopper() { return !cuda::absent(kGpu) && cuda::gpu(kGpu).architecture == 90; }

void record_all(bool passed) {
  for (const auto& [route, c] : kCaseOfRoute) record_check(route, 0, passed);
}

/// Doctor's records in a folder of their own, so that the suite's public calls reach the modelled
/// routes.
class PassedRoutes : public testing::Environment {
  void SetUp() override {
    setenv("FOVEAL_CACHE_DIR", folder_.c_str(), 1);
    if (has_hopper()) record_all(true);
  }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  const std::filesystem::path folder_ =
      std::filesystem::temp_directory_path() / ("foveal-" + std::to_string(std::random_device()()));
};
const auto* const kPasses = testing::AddGlobalTestEnvironment(new PassedRoutes);

class Sm100Trust : public testing::Test {
  void SetUp() override {
    if (!has_hopper()) GTEST_SKIP() << "the model needs a Hopper GPU";
  }
};

TEST_F(Sm100Trust, ARouteServesOnlyAfterTheDoctorHasPassedIt) {
  record_all(false);
  for (const auto& [route, c] : kCaseOfRoute) {
    const Sample sample(c);
    const Placement placed(sample.memory, kGpu);
    const Call call = placed(sample.call);
    EXPECT_THAT(explain(call).route, Not(HasSubstr("sm100")));
    const Checkup checkup = check_route(route);
    EXPECT_TRUE(checkup.passed()) << testing::PrintToString(checkup.failures);
    record_check(route, 0, true);
    EXPECT_EQ(explain(call).route, route);
    record_check(route, 0, false);
  }
  record_all(true);
}

}  // namespace
}  // namespace foveal::verify
