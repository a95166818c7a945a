// The decomposed route on HIP.
#include "hip/decomposed.hpp"

#include "decomposed/cta.hpp"
#include "decomposed/platform.hpp"
#include "hip/backend.hpp"
#include "hip/runtime.hpp"

namespace foveal::hip {
namespace {

using namespace decomposed;

const char* kernel_of(const Pack& /*job*/) { return "decomposed_pack"; }
const char* kernel_of(const Softmax<false>& /*job*/) { return "decomposed_softmax"; }
const char* kernel_of(const Softmax<true>& /*job*/) { return "decomposed_general_softmax"; }
const char* kernel_of(const Finish& /*job*/) { return "decomposed_finish"; }
const char* kernel_of(const Poison& /*job*/) { return "decomposed_poison"; }
const char* kernel_of(const Digest& /*job*/) { return "decomposed_digest"; }

class HipPlatform final : public Platform {
  [[nodiscard]] const Backend& backend() const override { return hip::backend(); }

  [[nodiscard]] Refusal absent(Device device) const override {
    return static_cast<const shader::Backend&>(backend()).unavailable(device);
  }

  /// The fused routes' guesses, so that the two are ranked by their work and traffic.
  [[nodiscard]] Rates rates(Device device) const override {
    const auto& [name, family, processors, refusal] = gpu(device);
    return {family.rates.bytes_per_second * processors, family.rates.flops_16 * processors,
            family.rates.flops_f32 * processors};
  }

  void with_device(Device device, const std::function<void()>& work) const override {
    const DeviceScope scope(device);
    work();
  }

  void launch(const Job& job, Device device, const Context& context) const override {
    constexpr int kMostHipThreads = 256;
    const auto launch_job = [&](const auto& any) {
      const Grid grid{any.ctas(), std::min(any.threads(), kMostHipThreads),
                      kMostGroups * sizeof(float)};
      hip::launch(kernel_of(any), any, grid, device, context);
    };
    std::visit(launch_job, job);
  }

  /// The one that goes with the runtime.
  [[nodiscard]] std::unique_ptr<GemmLibrary> open_library() const override {
    return open_hipblaslt(
        locate(HIP_VERSION_MAJOR >= 7 ? "libhipblaslt.so.1" : "libhipblaslt.so.0").c_str());
  }
};

const Platform& platform() {
  static const HipPlatform instance;
  return instance;
}

}  // namespace

Route decomposed_route() {
  return route_on<platform>("hip.decomposed",
                            "hipBLASLt GEMMs around a softmax: dense inputs of any head size",
                            Evidence::emulated);
}

}  // namespace foveal::hip
