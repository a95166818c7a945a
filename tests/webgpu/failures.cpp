// A lost device, a full one and a caller's unusable buffer are errors, and never end the process.
#include "core/support.hpp"
#include "webgpu/faults.hpp"
#include "webgpu/native/device.hpp"
#include "webgpu/support.hpp"

namespace foveal::verify {
namespace {

using webgpu::wgpu;

const Case kStep{.queries = 1, .keys = 9};
constexpr const char* kLost = "the WebGPU device is lost";

TEST_F(WebGpu, ADestroyedDeviceIsLost) {
  const Device device = open();
  const Sample sample(kStep);
  const Placement placed(sample.memory, device);
  attention(placed(sample.call));
  wgpu().DeviceDestroy(handle_.get());
  EXPECT_EQ(error_from([&] { attention(placed(sample.call)); }, ErrorKind::device), kLost);
  EXPECT_EQ(error_from([&] { std::ignore = placed.collect(sample.call); }, ErrorKind::device),
            kLost);
  EXPECT_EQ(fault_on(open(), kStep), "");
}

TEST_F(WebGpu, AMappedOrDestroyedBufferIsRefused) {
  const Device device = open();
  const Sample sample(kStep);
  const Placement placed(sample.memory, device);
  const auto handle = create_buffer(1 << 16, kArrayUsage, /*is_mapped=*/true);
  const webgpu::Buffer buffer(handle.get(), device);
  Call reading = placed(sample.call);
  Call writing = reading;
  reading.v.data = writing.out->data = buffer.data();
  int word = 0;
  const std::array<std::function<void()>, 4> uses{
      [&] { attention(reading); }, [&] { attention(writing); },
      [&] { buffer.write(&word, sizeof word); }, [&] { buffer.read(&word, sizeof word); }};

  for (const auto& use : uses) EXPECT_THAT(error_from(use), HasSubstr("buffer is mapped"));
  wgpu().BufferUnmap(handle.get());
  for (const auto& use : uses) use();
  wgpu().BufferDestroy(handle.get());
  for (const auto& use : uses) EXPECT_THAT(error_from(use), HasSubstr("buffer is destroyed"));
  EXPECT_EQ(fault_on(device, kStep), "");
}

class WebGpuFaults : public WebGpu {
 protected:
  void SetUp() override {
    WebGpu::SetUp();
    if (IsSkipped()) return;
    if (webgpu::library_name() != "Dawn") GTEST_SKIP() << "wgpu-native ends the process";
    if (fallible_adapter() == nullptr) GTEST_SKIP() << "needs Vulkan on Linux";
  }

  static std::shared_ptr<WGPUDeviceImpl> fallible_device() {
    return webgpu::request_device(fallible_adapter().get(), {WGPUFeatureName_TimestampQuery},
                                  WGPU_LIMITS_INIT);
  }

  /// Fails each call to Vulkan in turn, from the creation of a device to its release.
  static void fail_each_call(VulkanError error);
};

TEST_F(WebGpuFaults, ALossInASubmissionOrAWaitIsAnErrorFromThenOn) {
  const Sample sample(kStep);
  for (const char* function : {"vkQueueSubmit", "vkGetFenceStatus"}) {
    const Device device = webgpu::adopt(fallible_device().get());
    const Placement placed(sample.memory, device);
    const auto call = [&] {
      attention(placed(sample.call));
      std::ignore = placed.collect(sample.call);
    };
    const Fault fault(VulkanError::lost, 0, function);
    EXPECT_EQ(error_from(call, ErrorKind::device), kLost) << function;
    EXPECT_EQ(error_from(call, ErrorKind::device), kLost) << function;
  }
  EXPECT_EQ(fault_on(webgpu::adopt(fallible_device().get()), kStep), "");
}

TEST_F(WebGpuFaults, AFullDeviceIsOutOfMemoryAndGoesOn) {
  const Device device = webgpu::adopt(fallible_device().get());
  const webgpu::Buffer small(4, device);
  const Fault fault(VulkanError::out_of_memory, 0, "vkAllocateMemory");
  EXPECT_THAT(error_from([&] { webgpu::Buffer(256 << 20, device); }, ErrorKind::out_of_memory),
              HasSubstr("could not allocate 268435456 bytes: out of memory"));
  EXPECT_EQ(fault_on(device, kStep), "");
}

/// Everything that a driver does, with a kernel that takes no time to compile.
int doubled_by(webgpu::Driver& driver, int number) {
  webgpu::Dispatch dispatch;
  dispatch.grid = {1, 1};
  for (webgpu::Stretch& binding : dispatch.bindings) binding = {driver.create_buffer(4), 0, 4};
  dispatch.pipeline = driver.compile("double", R"(
      @group(0) @binding(7) var<storage, read_write> number: i32;
      @compute @workgroup_size(1) fn main() { number *= 2; })",
                                     false);
  driver.write(dispatch.bindings[webgpu::kOut], &number);
  driver.time([&] { driver.submit({dispatch}); });
  driver.read(&number, dispatch.bindings[webgpu::kOut]);
  return number;
}

void WebGpuFaults::fail_each_call(VulkanError error) {
  for (int spared = 0;; ++spared) {
    const Fault fault(error, spared);
    try {
      EXPECT_EQ(doubled_by(*webgpu::driver_for(fallible_device()), 21), 42) << Fault::struck();
    } catch (const Error& thrown) {
      EXPECT_NE(Fault::struck(), "") << thrown.what();
      EXPECT_THAT(thrown.what(), testing::ContainsRegex("device is lost|out of memory"))
          << Fault::struck();
    }
    if (!Fault::struck().empty()) continue;
    EXPECT_GT(spared, 0);
    return;
  }
}

TEST_F(WebGpuFaults, ALossAtAnyPointIsAnError) { fail_each_call(VulkanError::lost); }

TEST_F(WebGpuFaults, NoMemoryAtAnyPointIsAnError) { fail_each_call(VulkanError::out_of_memory); }

}  // namespace
}  // namespace foveal::verify
