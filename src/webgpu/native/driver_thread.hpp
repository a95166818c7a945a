// wgpu-native 29 panics, and then aborts, when a device fails within wgpuQueueSubmit,
// wgpuDevicePoll or wgpuDeviceRelease. No callback comes first. So it is called on a thread that
// can be given up: there, its `abort` puts the thread to sleep for good. By then the panic has
// freed wgpu's locks.
#pragma once

#include <functional>
#include <memory>
#include <thread>

namespace foveal::webgpu {

/// Used by one thread at a time.
class DriverThread {
 public:
  DriverThread();
  DriverThread(const DriverThread&) = delete;
  DriverThread& operator=(const DriverThread&) = delete;
  ~DriverThread();

  /// Waits for `work`, and throws what it throws. Returns false if wgpu-native has aborted, now or
  /// earlier. What was on the stack of `work` then stays there, and is never destroyed.
  [[nodiscard]] bool run(const std::function<void()>& work);

  struct Mailbox;

 private:
  std::shared_ptr<Mailbox> mailbox_;
  /// Absent where `abort` cannot be redirected.
  std::thread thread_;
};

}  // namespace foveal::webgpu
