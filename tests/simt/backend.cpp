// The back ends of the model's test program: the CPU, and Metal or HIP with the model for a driver.
#include "simt/backend.hpp"

#include "core/fail.hpp"
#include "cpu/backend.hpp"
#include "simt/gpu.hpp"

namespace foveal {
namespace {

model::Gpu& gpu_model() { return model::Gpu::instance(); }

class ModelBackend final : public simt::Backend {
 public:
  [[nodiscard]] DeviceKind kind() const override { return gpu_model().module().kind; }
  [[nodiscard]] std::span<const Route> routes() const override { return routes_; }
  [[nodiscard]] std::span<const simt::Gpu> gpus() const override { return {&gpu_, 1}; }

  [[nodiscard]] std::byte* allocate(size_t bytes, Device, const Context&) const override {
    std::byte* memory = gpu_model().allocate(bytes);
    if (memory == nullptr) fail(ErrorKind::out_of_memory, "the model has no {} bytes", bytes);
    return memory;
  }
  void release(std::byte* memory, Device, const Context&) const noexcept override {
    gpu_model().release(memory);
  }
  void copy(void* to, const void* from, size_t bytes, Device, const Context&) const override {
    std::memcpy(to, from, bytes);
  }

  /// As on Metal, a kernel reaches only the allocations that its dispatch names.
  void dispatch(const simt::Dispatch& d, Device, const Context&) const override try {
    model::Launch launch{
        .groups = d.grid.groups, .threads = d.grid.threads, .shared_bytes = d.grid.shared_bytes};
    for (const simt::Use& use : d.uses) {
      launch.regions.push_back(gpu_model().region_of(use.address, use.writes));
    }
    gpu_model().launch(gpu_model().kernel(d.kernel.c_str()), d.arguments.data(), d.features,
                       launch);
  } catch (const std::runtime_error& error) {
    fail(ErrorKind::device, "{} faults: {}", d.kernel, error.what());
  }

 private:
  /// So that small cases split their keys, and large ones do not.
  static constexpr int kProcessors = 4;

  std::vector<Route> routes_ = simt::fused_routes(kind());
  simt::Gpu gpu_{fmt::format("model of {}", gpu_model().module().gpu),
                 gpu_model().module().family,
                 kProcessors,
                 {}};
};

}  // namespace

std::span<const Backend* const> backends() {
  static const ModelBackend modelled;
  static const std::array<const Backend*, 2> all{&cpu::backend(), &modelled};
  return all;
}

}  // namespace foveal
