#include "hip/fault_words.hpp"

#include <atomic>
#include <map>
#include <mutex>

namespace foveal::hip {
namespace {

using Word = std::atomic<FaultCode>;

struct Words {
  std::mutex mutex;
  std::map<int, Word*> by_device;
};

Words& words() {
  // Never destroyed: another thread may still make calls at exit.
  static auto* const all = new Words;
  return *all;
}

/// ROCm gives pinned memory the same address on the host and on the device.
Word* new_word(Device device) {
  using Allocate = hipError_t (*)(void**, size_t, unsigned);
  const DeviceScope scope(device);
  const RelaxedCapture relaxed;
  void* memory = nullptr;
  check(FOVEAL_HIP_AS(Allocate, hipHostMalloc)(&memory, sizeof(Word),
                                               hipHostMallocMapped | hipHostMallocCoherent),
        "allocate host memory");
  return new (memory) Word(0);
}

}  // namespace

std::byte* fault_word(Device device) {
  auto& [mutex, by_device] = words();
  const std::scoped_lock lock(mutex);
  if (!by_device.contains(device.index)) by_device.emplace(device.index, new_word(device));
  return reinterpret_cast<std::byte*>(by_device[device.index]);
}

FaultCode take_fault(Device device) {
  auto& [mutex, by_device] = words();
  const std::scoped_lock lock(mutex);
  const auto found = by_device.find(device.index);
  return found == by_device.end() || *found->second == 0 ? 0 : found->second->exchange(0);
}

std::vector<Device> await_used_devices() {
  std::vector<Device> used;
  {
    const std::scoped_lock lock(words().mutex);
    for (const auto& [index, word] : words().by_device) used.push_back({DeviceKind::hip, index});
  }
  for (const Device device : used) {
    const DeviceScope scope(device);
    check(FOVEAL_HIP(hipDeviceSynchronize)(), "finish the device's work");
  }
  return used;
}

}  // namespace foveal::hip
