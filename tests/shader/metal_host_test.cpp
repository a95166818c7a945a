// A call inside the caller's own command buffer, over the caller's own buffers.
#include <gmock/gmock.h>

#include "core/operands.hpp"
#include "foveal/error.hpp"
#include "foveal/metal.h"
#include "shader/metal_driver.hpp"
#include "verify/trial.hpp"

namespace foveal::verify {
namespace {

namespace driver = metal::driver;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// A decode step whose keys are split, so that it needs a workspace.
class MetalHost : public testing::Test {
 protected:
  MetalHost() {
    for_each_input(call, [&](std::string_view /*name*/, Tensor& input) { lend(sample, input); });
    lend(sample, *call.out);
    lend(sample, *call.lse);
  }

  /// Moves a tensor's block of memory into a buffer of its own.
  void lend(const Sample& owner, Tensor& t) {
    const Block& block = owner.memory.blocks()[owner.memory.block_of(t)];
    handles.push_back(buffers.emplace_back(driver::new_buffer(block.bytes)).get());
    std::memcpy(driver::contents(handles.back()), block.data(), block.bytes);
    t.data = driver::contents(handles.back()) + (static_cast<std::byte*>(t.data) - block.data());
    t.device = {DeviceKind::metal, 0};
  }

  static Output collect(const Tensor& t, driver::Handle buffer) {
    const std::byte* contents = driver::contents(buffer);
    return {{contents, contents + driver::extent(buffer).bytes},
            static_cast<std::byte*>(t.data) - contents};
  }

  void encode(void* command_buffer) {
    foveal_metal_stream stream{command_buffer, handles.data(), handles.size()};
    attention(call, {.stream = &stream});
  }

  void expect_refusal(const char* reason) {
    EXPECT_THAT([&] { encode(&commands); }, ThrowsMessage<Error>(HasSubstr(reason)));
    EXPECT_TRUE(commands.commands.empty());
  }

  const Sample sample{{.keys = 1100, .heads = 4}};
  Call call = sample.call;
  std::vector<driver::Object> buffers;
  std::vector<driver::Handle> handles;  ///< Those of `out` and `lse` are the last.
  model::CommandBuffer commands;
};

TEST_F(MetalHost, EncodesAndLeavesTheCommitToTheCaller) {
  const auto failure = [&] {
    return Judge(sample.call)(
               {collect(*call.out, handles.end()[-2]), collect(*call.lse, handles.back())})
        .failure;
  };
  encode(&commands);
  EXPECT_NE(failure(), "");
  EXPECT_EQ(commands.kept.size(), 1) << "the workspace";
  commands.run();
  EXPECT_EQ(failure(), "");
}

TEST_F(MetalHost, CheckWaitsForCommittedWork) {
  const Sample partial({.batch = 2, .keys = 40, .cache = Cache::partial});
  call = partial.call;
  store(address_of(*call.kv_lengths, {1}), 41);
  for (Tensor* t : {&call.q, &call.k, &call.v, &*call.kv_lengths, &*call.out, &*call.lse})
    lend(partial, *t);
  encode(&commands);
  EXPECT_NO_THROW(check());
  commands.commit();
  EXPECT_THAT(check, ThrowsMessage<Error>(HasSubstr("capacity for sequence 1")));
}

TEST_F(MetalHost, BuildsAPipelineForNewOptionsAlone) {
  encode(&commands);
  const int built = model::pipelines_built();
  call.k = slice(call.k, 1, 0, 900);
  call.v = slice(call.v, 1, 0, 900);
  encode(&commands);
  EXPECT_EQ(model::pipelines_built(), built);
  call.q = slice(call.q, 3, 0, 56);
  call.k = slice(call.k, 3, 0, 56);
  call.softcap = 30;
  encode(&commands);
  EXPECT_GT(model::pipelines_built(), built);
}

TEST_F(MetalHost, CutsALongCallIntoDispatches) {
  const Sample prompt({.queries = 2048, .keys = 1, .d = 512, .dtype = DType::bf16});
  call = prompt.call;
  for (Tensor* t : {&call.q, &call.k, &call.v, &*call.out, &*call.lse}) lend(prompt, *t);
  const auto dispatches_over = [&](int keys) {
    for (Tensor* cache : {&call.k, &call.v}) cache->shape[1] = keys, cache->strides[1] = 0;
    commands = {};
    encode(&commands);
    return commands.commands.size();
  };
  EXPECT_EQ(dispatches_over(1 << 10), 1);
  // That is just under 2^37 multiply-adds.
  EXPECT_EQ(dispatches_over(43'000), 2);
  // Its 64 threadgroups, four for each processor at a time.
  EXPECT_EQ(dispatches_over(1 << 18), 4);
  // Two such passes, and a dispatch that finishes each.
  EXPECT_EQ(dispatches_over(1 << 19), 10);
}

TEST_F(MetalHost, CopiesAHostArrayWhoseAddressABufferHasToo) {
  const Backend& metal = backend_for(DeviceKind::metal);
  const Device gpu{DeviceKind::metal, 0};
  const Context context;
  const std::array given{1, 2, 3, 4};
  model::next_gpu_address = given.data();
  const Buffer buffer = allocate(metal, sizeof(given), gpu, context);
  std::array<int, 4> returned{};
  metal.copy(buffer.get(), given.data(), sizeof(given), gpu, context);
  metal.copy(returned.data(), buffer.get(), sizeof(given), gpu, context);
  EXPECT_EQ(returned, given);
}

TEST_F(MetalHost, RefusesABufferThatIsNotListed) {
  handles.pop_back();
  expect_refusal("expected a gpuAddress in one of the stream's buffers");
}

TEST_F(MetalHost, RefusesANullBuffer) {
  handles[2] = nullptr;
  expect_refusal("buffers[2] is null");
}

TEST_F(MetalHost, RefusesAnUntrackedBuffer) {
  static_cast<model::MetalBuffer*>(handles[1])->tracks_hazards = false;
  expect_refusal("buffers[1] is untracked");
}

TEST_F(MetalHost, RefusesHostArrays) {
  call = sample.call;
  call.backend = "metal";
  expect_refusal("cannot copy host arrays");
}

TEST_F(MetalHost, RefusesAStreamWithoutACommandBuffer) {
  EXPECT_THAT([&] { encode(nullptr); }, ThrowsMessage<Error>(HasSubstr("command_buffer is null")));
}

}  // namespace
}  // namespace foveal::verify
