#include "decomposed/host_platform.hpp"

#include <dlfcn.h>

#include "cpu/backend.hpp"
#include "decomposed/platform.hpp"

namespace foveal::verify {
namespace {

using namespace decomposed;

struct Alone {
  int index = 0;
  int thread = 0;
  int threads = 1;

  static void sync() {}
  static float max(float x) { return x; }
  static float sum(float x) { return x; }
};

/// Its clock is the stand-in's, so races have the same outcome on every run.
class HostBackend final : public Backend {
  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::cpu; }
  [[nodiscard]] std::span<const Route> routes() const override { return {&host_route(), 1}; }
  [[nodiscard]] std::vector<std::string> device_names() const override { return {"stand-in"}; }
  [[nodiscard]] std::byte* allocate(size_t bytes, Device d, const Context& c) const override {
    return cpu::backend().allocate(bytes, d, c);
  }
  void release(std::byte* memory, Device d, const Context& c) const noexcept override {
    cpu::backend().release(memory, d, c);
  }
  void copy(void* to, const void* from, size_t bytes, Device, const Context&) const override {
    if (host().is_capturing) host().library.complaints += "waited during a capture\n";
    std::memcpy(to, from, bytes);
  }
  void merge(const MergeProblem& p, const Context& c) const override { cpu::backend().merge(p, c); }
  [[nodiscard]] bool is_capturing(Device, const Context&) const override {
    return host().is_capturing;
  }
  [[nodiscard]] Timer timer(Device, const Context&, Operands) const override {
    return [](const std::function<void()>& work) {
      const double start = host().library.clock;
      work();
      return host().library.clock - start;
    };
  }
};

class HostPlatform final : public Platform {
  [[nodiscard]] const Backend& backend() const override { return backend_; }
  [[nodiscard]] Refusal absent(Device) const override { return {}; }
  /// So slow that small calls are cut into blocks, as large ones are on a GPU.
  [[nodiscard]] Rates rates(Device) const override { return {1e8, 1e10, 1e10}; }
  void with_device(Device, const std::function<void()>& work) const override { work(); }
  [[nodiscard]] std::unique_ptr<GemmLibrary> open_library() const override {
    return open_hipblaslt(FOVEAL_STAND_IN);
  }

  void launch(const Job& job, Device, const Context&) const override {
    std::visit([](const auto& any) { run_ctas(any); }, job);
  }
  static void run_ctas(const auto& job) {
    if constexpr (requires { job.scores; }) {
      const int64_t bytes = job.scores.at(job.ctas(), 0) - job.scores.data;
      host().most_score_bytes = std::max(host().most_score_bytes, bytes);
    }
    for (int index = 0; index < job.ctas(); ++index) job.run(Alone{index});
  }

  HostBackend backend_;
};

std::unique_ptr<Platform> current = std::make_unique<HostPlatform>();
const Platform& platform() { return *current; }

}  // namespace

Host& host() {
  static Host instance{*reinterpret_cast<StandIn* (*)()>(
      dlsym(dlopen(FOVEAL_STAND_IN, RTLD_NOW), "foveal_stand_in"))()};
  return instance;
}

const Route& host_route() {
  static const Route route = route_on<platform>("cpu.decomposed", "", Evidence::emulated);
  return route;
}

void restart_host_platform() { current = std::make_unique<HostPlatform>(); }

}  // namespace foveal::verify
