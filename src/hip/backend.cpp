#include "hip/backend.hpp"

#include "foveal/error.hpp"
#include "hip/decomposed.hpp"
#include "hip/runtime.hpp"

namespace foveal::hip {
namespace {

class HipBackend final : public shader::Backend {
 public:
  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::hip; }
  [[nodiscard]] std::span<const Gpu> gpus() const override { return hip::gpus(); }

  [[nodiscard]] std::span<const Route> routes() const override {
    static const std::vector<Route> all = [] {
      std::vector<Route> listed = shader::fused_routes(DeviceKind::hip);
      listed.push_back(decomposed_route());
      return listed;
    }();
    return all;
  }

  [[nodiscard]] std::byte* allocate(size_t bytes, Device device,
                                    const Context& context) const override {
    using Allocate = hipError_t (*)(void**, size_t, hipStream_t);
    const DeviceScope scope(device);
    void* memory = nullptr;
    check(FOVEAL_HIP_AS(Allocate, hipMallocAsync)(&memory, bytes, stream_of(context)),
          "allocate memory");
    return static_cast<std::byte*>(memory);
  }

  void release(std::byte* memory, Device device, const Context& context) const noexcept override {
    try {
      const DeviceScope scope(device);
      check(FOVEAL_HIP(hipFreeAsync)(memory, stream_of(context)), "free memory");
    } catch (const Error&) {
      // The device is lost, and its memory with it.
    }
  }

  void copy(void* to, const void* from, size_t bytes, Device device,
            const Context& context) const override {
    const DeviceScope scope(device);
    hipStream_t stream = stream_of(context);
    check(FOVEAL_HIP(hipMemcpyAsync)(to, from, bytes, hipMemcpyDefault, stream), "copy memory");
    check(FOVEAL_HIP(hipStreamSynchronize)(stream), "finish the stream's work");
  }

  void dispatch(const shader::Dispatch& d, Device device, const Context& context) const override {
    launch_by_address(d.kernel, d.arguments.data(), d.grid, device, context);
  }

  [[nodiscard]] bool is_capturing(Device device, const Context& context) const override {
    const DeviceScope scope(device);
    hipStreamCaptureStatus status{};
    check(FOVEAL_HIP(hipStreamIsCapturing)(stream_of(context), &status), "query a stream");
    return status != hipStreamCaptureStatusNone;
  }

  [[nodiscard]] std::string driver_version() const override {
    int version = 0;
    check(FOVEAL_HIP(hipRuntimeGetVersion)(&version), "read its version");
    return std::to_string(version);
  }
};

}  // namespace

const Backend& backend() {
  static const HipBackend instance;
  return instance;
}

}  // namespace foveal::hip
