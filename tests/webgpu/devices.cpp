// A caller's own device and buffers.
#include "core/operands.hpp"
#include "core/support.hpp"
#include "webgpu/support.hpp"

namespace foveal::verify {
namespace {

const Case kPrompt{.batch = 2, .queries = 40, .keys = 70, .heads = 4, .kv_heads = 2};

TEST_F(WebGpu, RoutesFollowTheDevicesFeatures) {
  for (const bool with_f16 : {false, true}) {
    for (const bool with_subgroups : {false, true}) {
      std::vector<WGPUFeatureName> features;
      if (with_f16) features.push_back(WGPUFeatureName_ShaderF16);
      if (with_subgroups) features.push_back(subgroups());
      const Device device = open(features);
      EXPECT_EQ(fault_on(device, kPrompt), "");
      if (webgpu::wgpu().DeviceHasFeature(handle_.get(), subgroups()) != 0) {
        EXPECT_EQ(fault_on(device, kPrompt, "webgpu.broadcast"), "");
      } else {
        EXPECT_THAT(error_from([&] { fault_on(device, kPrompt, "webgpu.broadcast"); },
                               ErrorKind::unsupported),
                    HasSubstr("needs subgroups"));
      }
    }
  }
}

TEST_F(WebGpu, AdoptingTwiceGivesOneDevice) {
  const Device device = open();
  EXPECT_EQ(webgpu::adopt(handle_.get()), device);
  EXPECT_NE(open(), device);
}

/// As in a runtime's arena: every array is in one buffer, and neighbours share 256 bytes.
TEST_F(WebGpu, AllArraysInOneBufferOfTheCaller) {
  const Device device = open();
  Case c = kPrompt;
  c.sharing = Sharing::v_in_k;
  const Sample sample(c);
  std::vector<size_t> offsets{16};
  for (const Block& block : sample.memory.blocks()) {
    offsets.push_back(round_up<size_t>(offsets.back() + block.bytes, 16));
  }
  const webgpu::Buffer arena(create_buffer(offsets.back()).get(), device);
  const auto place = [&](Tensor& t) {
    const size_t index = sample.memory.block_of(t);
    const Block& block = sample.memory.blocks()[index];
    arena.write(block.data(), block.bytes, offsets[index]);
    t.data = arena.data() + offsets[index] + (static_cast<std::byte*>(t.data) - block.data());
    t.device = device;
  };
  Call call = sample.call;
  for_each_input(call, [&](std::string_view /*name*/, Tensor& input) { place(input); });
  place(*call.out);
  place(*call.lse);
  attention(call);

  const auto collect = [&](const Tensor& host) {
    const size_t index = sample.memory.block_of(host);
    const Block& block = sample.memory.blocks()[index];
    Output output{std::vector<std::byte>(block.bytes),
                  static_cast<std::byte*>(host.data) - block.data()};
    arena.read(output.bytes.data(), block.bytes, offsets[index]);
    return output;
  };
  EXPECT_EQ(Judge(sample.call)({collect(*sample.call.out), collect(*sample.call.lse)}).failure, "");
}

TEST_F(WebGpu, WritesOfAnyBytesLeaveTheirNeighbours) {
  const webgpu::Buffer buffer(11);
  buffer.write("abcdefghijk", 11);
  buffer.write("XYZ", 3, 3);
  buffer.write("Q", 1, 8);
  std::string read(10, ' ');
  buffer.read(read.data(), 10, 1);
  EXPECT_EQ(read, "bcXYZghQjk");
  EXPECT_THAT(error_from([&] { buffer.read(read.data(), 10, 2); }), HasSubstr("within its 11"));
}

TEST_F(WebGpu, RefusesMemoryThatIsNotTheDevices) {
  const Device device = open();
  const auto refusal = [&](const auto& handle) {
    return error_from([&] { const webgpu::Buffer buffer(handle.get(), device); });
  };
  EXPECT_THAT(refusal(create_buffer(64, WGPUBufferUsage_Storage)), HasSubstr("CopySrc"));
  EXPECT_THAT(refusal(create_buffer(62)), HasSubstr("multiple of 4"));

  const Sample sample(kPrompt);
  const Placement placed(sample.memory, device);
  Call call = placed(sample.call);
  const webgpu::Buffer small(64, device);
  call.v.data = small.data();
  EXPECT_THAT(error_from([&] { attention(call); }), HasSubstr("expected at most 64"));
  call.v.data = sample.call.v.data;
  EXPECT_THAT(error_from([&] { attention(call); }), HasSubstr("in a buffer of this WebGPU device"));
}

TEST_F(WebGpu, TimesKernelsAndNothingElse) {
  const Device device = open({WGPUFeatureName_TimestampQuery});
  const Sample sample(kPrompt);
  const Placement placed(sample.memory, device);
  EXPECT_EQ(webgpu::kernel_seconds(device, [] {}), 0);
  EXPECT_GT(webgpu::kernel_seconds(device, [&] { attention(placed(sample.call)); }), 0);
  EXPECT_THAT(error_from([&] { webgpu::kernel_seconds(open(), [] {}); }, ErrorKind::unsupported),
              HasSubstr("timestamp-query"));
}

}  // namespace
}  // namespace foveal::verify
