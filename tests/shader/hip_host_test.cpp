// The HIP back end as it ships, over a stand-in for libamdhip64 that this program has already
// loaded, as PyTorch would have.
#include <gmock/gmock.h>

#include "decomposed/stand_in.hpp"
#include "foveal/error.hpp"
#include "foveal/settings.hpp"
#include "foveal/tuning.hpp"
#include "shader/hip_runtime.hpp"
#include "verify/trial.hpp"

namespace foveal::verify {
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
}

TEST(HipHost, ReusesPlainMemoryWithoutWaiting) {
  const Sample sample(kSplitDecode);
  const Placement placed(sample.memory, {DeviceKind::hip, 0});
  hip_log() = {};
  attention(placed(sample.call));
  EXPECT_EQ(hip_log().async_allocations, 0);
  hip_log() = {};
  attention(placed(sample.call));
  EXPECT_EQ(hip_log().plain_allocations + hip_log().async_allocations, 0);
  EXPECT_EQ(hip_log().event_waits, 1) << "for the workspace's last use";
  EXPECT_EQ(hip_log().device_waits, 0);
  EXPECT_EQ(hip_log().kernels, 2) << "a call without index arrays searches for no faults";
}

TEST(HipHost, FreesALargeBlock) {
  hip_log() = {};
  allocate(backend_for(DeviceKind::hip), size_t{257} << 20, {DeviceKind::hip, 0}, {}).reset();
  EXPECT_EQ(hip_log().plain_allocations, 1);
  EXPECT_GE(hip_log().device_waits, 1);
}

TEST(HipHost, ReportsAFaultFromAReplayedGraph) {
  const Sample sample({.keys = 1100, .heads = 4, .cache = Cache::partial});
  const Placement placed(sample.memory, {DeviceKind::hip, 1});
  const Call call = placed(sample.call);
  hip_log() = {};
  hip_log().is_capturing = true;
  attention(call);
  hip_log().is_capturing = false;
  EXPECT_EQ(hip_log().async_allocations, 1);
  const auto replay = [] {
    for (const auto& node : hip_log().graph) node();
  };
  replay();
  EXPECT_NO_THROW(check());
  EXPECT_EQ(Judge(sample.call)(placed.collect(sample.call)).failure, "");
  store(address_of(*call.kv_lengths, {0}), 1101);
  replay();
  EXPECT_THAT(check, testing::ThrowsMessage<Error>(HasSubstr("on hip:1, kv_lengths")));
  EXPECT_EQ(hip_log().current_device, 0);
  hip_log() = {};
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

TEST(HipHost, DecomposedRouteTunesAndIsRight) {
  setenv("FOVEAL_CACHE_DIR", (testing::TempDir() + "foveal hip").c_str(), 1);
  StandIn& library = *foveal_stand_in();
  library.candidates = {{}, {.fault = StandIn::Fault::one_wrong_element}};
  const Route& route = *find_route("hip.decomposed").second;
  const auto is_right = [&](const Case& c) {
    const Outcome outcome = try_route(route, {DeviceKind::hip, 0}, Sample(c), 1 << 18);
    EXPECT_EQ(outcome.failure, "");
    return !outcome.refusal;
  };
  clear_tuning();
  // Longer than a workgroup's registers hold.
  EXPECT_TRUE(is_right({.queries = 2, .keys = 20'000, .d = 8}));
  EXPECT_EQ(std::ranges::count(library.runs, 1), 2) << "one warm-up for each of the two GEMMs";
  for (int seed = 0, accepted = 0; accepted < 40; ++seed) {
    const Case c = draw_case(seed);
    if (c.batch * c.heads * c.queries > 200 || c.keys > 1000) continue;
    set_settings({.f16_scores = c.dtype == DType::bf16 && !c.scale && !c.rising && seed % 2 == 0});
    accepted += is_right(c) ? 1 : 0;
  }
  EXPECT_EQ(library.complaints, "");
  set_settings({});
  clear_tuning();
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
}  // namespace foveal::verify
