#include "webgpu/backend.hpp"

#include "webgpu/convert.hpp"
#include "webgpu/gpu.hpp"
#include "webgpu/merge.hpp"
#include "webgpu/routes.hpp"
#include "webgpu/sum.hpp"

namespace foveal::webgpu {
namespace {

class WebGpuBackend final : public Backend {
 public:
  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::webgpu; }
  [[nodiscard]] std::span<const Route> routes() const override { return webgpu::routes(); }
  [[nodiscard]] std::vector<std::string> device_names() const override { return gpu_names(); }

  [[nodiscard]] std::byte* allocate(size_t bytes, Device device,
                                    const Context& /*context*/) const override {
    return Session(device)->memory.allocate(bytes);
  }

  void release(std::byte* memory, Device device,
               const Context& /*context*/) const noexcept override {
    Session(device)->memory.release(memory);
  }

  void copy(void* to, const void* from, size_t bytes, Device device,
            const Context& /*context*/) const override {
    const Session gpu(device);
    if (gpu->memory.holds(to)) return gpu->memory.write(static_cast<std::byte*>(to), from, bytes);
    gpu->memory.read(to, static_cast<const std::byte*>(from), bytes);
  }

  void merge(const MergeProblem& p, const Context& /*context*/) const override { webgpu::merge(p); }
  void convert(const ConvertProblem& p, const Context& /*context*/) const override {
    webgpu::convert(p);
  }
  void append(const AppendProblem& p, const Context& /*context*/) const override {
    webgpu::append(p);
  }
  void sum(const SumProblem& p, const Context& /*context*/) const override { webgpu::sum(p); }

  [[nodiscard]] FaultCode take_fault(Device device) const override {
    return webgpu::take_fault(device);
  }
  [[nodiscard]] std::vector<Device> await_used_devices() const override {
    return webgpu::await_used_devices();
  }

  [[nodiscard]] Timer timer(Device device, const Context& context,
                            Operands operands) const override {
    if (!facts_of(device).has_timestamps) return Backend::timer(device, context, operands);
    return [device](const auto& work) { return Session(device)->driver->time(work); };
  }
};

}  // namespace

const Backend& backend() {
  static const WebGpuBackend instance;
  return instance;
}

}  // namespace foveal::webgpu
