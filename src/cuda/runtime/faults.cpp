#include "cuda/runtime/faults.hpp"

#include <atomic>
#include <mutex>

#include "cuda/runtime/runtime.hpp"

namespace foveal::cuda {
namespace {

/// Pinning works on whole pages. They are the process's own, so that reading a flag stays safe
/// after the application has reset the device.
struct alignas(64 * 1024) Flag {
  std::atomic<FaultCode> code = 0;
  std::atomic<FaultCode*> device_address = nullptr;
  std::once_flag is_pinned;
};

/// Until then `check` leaves the driver alone, and the process can still fork.
std::atomic<bool> is_any_pinned = false;

/// Never freed, since a kernel may still report while the process ends.
Flag& flag_of(Device device) {
  static Flag* const flags = new Flag[gpus().size()];
  return flags[device.index];
}

/// Pinning queues nothing, so it is safe while a graph is being captured.
void pin(Flag& flag) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "relax a capture");
  const cudaError_t pinned =
      cudaHostRegister(&flag.code, sizeof(flag.code), cudaHostRegisterMapped);
  check(cudaThreadExchangeStreamCaptureMode(&mode), "restore a capture");
  check(pinned, "pin the flag for faults");
  void* address = nullptr;
  check(cudaHostGetDevicePointer(&address, &flag.code, 0), "map the flag for faults");
  flag.device_address = static_cast<FaultCode*>(address);
  is_any_pinned = true;
}

}  // namespace

FaultCode* fault_flag(Device device) {
  Flag& flag = flag_of(device);
  if (flag.device_address == nullptr) std::call_once(flag.is_pinned, pin, flag);
  return flag.device_address;
}

FaultCode take_fault(Device device) {
  if (absent(device)) return 0;
  std::atomic<FaultCode>& code = flag_of(device).code;
  return code.load(std::memory_order_relaxed) == 0 ? 0 : code.exchange(0);
}

std::vector<Device> await_used_devices() {
  std::vector<Device> used;
  for (int index = 0; is_any_pinned && index < std::ssize(gpus()); ++index) {
    const Device device{DeviceKind::cuda, index};
    if (flag_of(device).device_address == nullptr) continue;
    const DeviceScope scope(device);
    check(cudaDeviceSynchronize(), "finish the device's work");
    used.push_back(device);
  }
  return used;
}

}  // namespace foveal::cuda
