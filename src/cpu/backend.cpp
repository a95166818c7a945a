#include "cpu/backend.hpp"

#include <new>

#include "core/fail.hpp"

namespace foveal::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::cpu; }
  [[nodiscard]] std::span<const Route> routes() const override { return {}; }
  [[nodiscard]] std::vector<std::string> device_names() const override { return {"CPU"}; }

  [[nodiscard]] std::byte* allocate(size_t bytes, Device /*device*/,
                                    const Context& /*context*/) const override {
    void* memory = ::operator new (bytes, std::align_val_t{kWorkspaceAlignment}, std::nothrow);
    if (memory == nullptr) fail(ErrorKind::out_of_memory, "cannot allocate {} bytes", bytes);
    return static_cast<std::byte*>(memory);
  }
  void release(std::byte* memory, Device /*device*/,
               const Context& /*context*/) const noexcept override {
    ::operator delete (memory, std::align_val_t{kWorkspaceAlignment});
  }
  void copy(void* to, const void* from, size_t bytes, Device /*device*/,
            const Context& /*context*/) const override {
    std::memcpy(to, from, bytes);
  }

  void merge(const MergeProblem& /*problem*/, const Context& /*context*/) const override {
    fail(ErrorKind::unsupported, "the CPU back end has no merge");
  }
};

}  // namespace

const Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

}  // namespace foveal::cpu
