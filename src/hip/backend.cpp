#include "hip/backend.hpp"

#include "foveal/error.hpp"
#include "hip/decomposed.hpp"
#include "hip/fault_words.hpp"
#include "hip/memory.hpp"

namespace foveal::hip {
namespace {

class HipBackend final : public shader::Backend {
 public:
  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::hip; }
  [[nodiscard]] std::span<const Gpu> gpus() const override { return hip::gpus(); }
  [[nodiscard]] std::string absence() const override { return hip::absence(); }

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
    return allocate_memory(bytes, device, context);
  }

  void release(std::byte* memory, Device device, const Context& context) const noexcept override {
    try {
      release_memory(memory, device, context);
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

  [[nodiscard]] std::byte* fault_word(Device device, const Context& /*context*/) const override {
    return hip::fault_word(device);
  }
  [[nodiscard]] FaultCode take_fault(Device device) const override {
    return hip::take_fault(device);
  }
  [[nodiscard]] std::vector<Device> await_used_devices() const override {
    return hip::await_used_devices();
  }

  [[nodiscard]] bool is_capturing(Device device, const Context& context) const override {
    const DeviceScope scope(device);
    return hip::is_capturing(context);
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
