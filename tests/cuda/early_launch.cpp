// With programmatic dependent launch a kernel may start before the one ahead of it has ended.
// Foveal between two foreign kernels must not let the second start while the first still writes.
#include <cuda_runtime_api.h>

#include "conformance/suite.hpp"
#include "cuda/runtime/runtime.hpp"

namespace foveal::verify {
namespace {

/// `write_late` admits the next kernel, and sets word 0 after 20 ms. `read_early` copies that to
/// word 1 without waiting, as a kernel may with what was made two launches back.
constexpr const char* kForeignKernels = R"(
.version 8.0
.target sm_90
.address_size 64
.visible .entry write_late(.param .u64 words) {
  .reg .u64 address, deadline, now;
  .reg .pred is_early;
  griddepcontrol.launch_dependents;
  mov.u64 deadline, %globaltimer;
  add.u64 deadline, deadline, 20000000;
spin:
  mov.u64 now, %globaltimer;
  setp.lt.u64 is_early, now, deadline;
  @is_early bra spin;
  ld.param.u64 address, [words];
  st.volatile.u32 [address], 1;
  ret;
}
.visible .entry read_early(.param .u64 words) {
  .reg .u64 address;
  .reg .u32 word;
  ld.param.u64 address, [words];
  ld.volatile.u32 word, [address];
  st.volatile.u32 [address+4], word;
  ret;
}
)";

class EarlyLaunch : public Routes {
 protected:
  /// Whether `read_early` saw what `write_late` wrote, with `between` queued between them.
  static bool sees_the_write(const std::function<void()>& between) {
    static auto* const library = [] {
      cudaLibrary_t loaded = nullptr;
      cuda::check(cudaLibraryLoadData(&loaded, kForeignKernels, {}, {}, 0, {}, {}, 0), "load PTX");
      return loaded;
    }();
    const Context context;
    const Buffer memory = allocate(backend(), 8, device(), context);
    std::byte* const address = memory.get();
    const auto launch = [&](const char* name) {
      cudaKernel_t kernel = nullptr;
      cuda::check(cudaLibraryGetKernel(&kernel, library, name), "find a kernel");
      cuda::launch(kernel, &address, {}, device(), context);
    };
    std::array<int, 2> words{};
    // The first round loads the kernels, which may wait for the device.
    for (int round = 0; round < 2; ++round) {
      words = {};
      backend().copy(address, words.data(), sizeof(words), device(), context);
      launch("write_late");
      between();
      launch("read_early");
      backend().copy(words.data(), address, sizeof(words), device(), context);
    }
    return words[1] == 1;
  }
};

TEST_P(EarlyLaunch, NextKernelStartsOnlyAfterThePreviousOneHasEnded) {
  if (cuda::gpu(device()).architecture < 90 || sees_the_write([] {})) {
    GTEST_SKIP() << "kernels do not overlap on this device";
  }
  for (const Case& c : typical_cases()) {
    const Sample sample(c);
    if (!accepts(sample)) continue;
    const Placement placed(sample.memory, device());
    EXPECT_TRUE(sees_the_write([&] { attention(forced(placed, sample)); })) << describe(c);
    if (accepted() == 3) break;
  }
}

INSTANTIATE_TEST_SUITE_P(Conformance, EarlyLaunch,
                         testing::ValuesIn(every_route_on(DeviceKind::cuda)), target_name);

}  // namespace
}  // namespace foveal::verify
