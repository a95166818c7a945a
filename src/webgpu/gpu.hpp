// The devices of the back end, each opened when it is first used.
#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "core/backend.hpp"
#include "webgpu/driver.hpp"
#include "webgpu/memory.hpp"

namespace foveal::webgpu {

inline constexpr int kPlaceholderBytes = 256;

struct Gpu {
  explicit Gpu(const Adapter& adapter);

  Facts facts;
  std::unique_ptr<Driver> driver;
  Memory memory;
  /// By the kernel's name and constants.
  std::unordered_map<std::string, Handle> pipelines;
  /// For the bindings that a kernel leaves unused: the read ones, `kOut` and `kAux`.
  std::array<Handle, 3> placeholders;
  /// Where wgsl/faults.wgsl leaves the complement of a `FaultCode`.
  Handle fault_word;
  /// Whether a search for faults has yet to be heard from. It is read outside a session too.
  std::atomic<bool> awaits_reports = false;
};

/// One thread's turn on a device. Turns nest.
class Session {
 public:
  explicit Session(Device device);

  Gpu* operator->() const { return gpu_; }
  Gpu& operator*() const { return *gpu_; }

 private:
  std::unique_lock<std::recursive_mutex> turn_;
  Gpu* gpu_ = nullptr;
};

std::vector<std::string> gpu_names();
/// Why there is no such device, if there is none.
Refusal absence_of(Device device);
/// Opens nothing. Throws if there is no such device.
const Facts& facts_of(Device device);

/// As `Backend`'s. Neither opens a device.
FaultCode take_fault(Device device);
std::vector<Device> await_used_devices();

/// Lists one more device, unless it has been listed under this `identity`.
Device add_gpu(const void* identity, const std::function<Adapter()>& describe);

}  // namespace foveal::webgpu
