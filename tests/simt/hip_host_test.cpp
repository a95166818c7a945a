// The HIP back end as it ships, over a stand-in for libamdhip64 that this program has already
// loaded, as PyTorch would have.
#include <gmock/gmock.h>

#include "check/trial.hpp"
#include "foveal/error.hpp"
#include "simt/hip_runtime.hpp"

namespace foveal::check {
namespace {

using model::hip_log;
using testing::ElementsAre;
using testing::HasSubstr;

const Case kSplitDecode{.keys = 1100, .heads = 4};

TEST(HipHost, RunsOnTheCallersDeviceAndStream) {
  int stream = 0;
  const Context context{.stream = &stream};
  const Sample sample(kSplitDecode);
  hip_log() = {};
  {
    const Placement placed(sample.memory, {DeviceKind::hip, 1}, context);
    for (int call = 0; call < 2; ++call) attention(placed(sample.call), context);
    EXPECT_EQ(Judge(sample.call)(placed.collect(sample.call)).failure, "");
  }
  EXPECT_THAT(hip_log().devices, ElementsAre(1));
  EXPECT_THAT(hip_log().streams, ElementsAre(&stream));
  EXPECT_EQ(hip_log().current_device, 0);
  EXPECT_EQ(hip_log().modules_loaded, 1);
  EXPECT_EQ(hip_log().live_allocations, 0);
}

TEST(HipHost, TakesHostArrays) {
  const Sample sample({.queries = 70, .keys = 90, .heads = 2, .dtype = DType::bf16});
  const Placement placed(sample.memory, {});
  Call call = placed(sample.call);
  call.backend = "hip";
  attention(call);
  EXPECT_EQ(Judge(sample.call)(placed.collect(sample.call)).failure, "");
}

TEST(HipHost, NamesAGpuThatTheBuildLacks) {
  const Sample sample(kSplitDecode);
  const Route& route = *find_route("hip.decode").second;
  EXPECT_THAT(refusal_of(route, {DeviceKind::hip, model::kHipDevices - 1}, sample).value_or(""),
              HasSubstr("the GPU is gfx803, and this build has kernels for gfx1100"));
  EXPECT_EQ(refusal_of(route, {DeviceKind::hip, model::kHipDevices}, sample), "there is no hip:3");
}

TEST(HipHost, RunningOutOfMemoryLeavesNoErrorBehind) {
  try {
    allocate(backend_for(DeviceKind::hip), size_t{1} << 55, {DeviceKind::hip, 0}, {});
    FAIL() << "allocated 32 PiB";
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::out_of_memory);
  }
  EXPECT_EQ(hip_log().last_error, 0);
}

}  // namespace
}  // namespace foveal::check
