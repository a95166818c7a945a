// The words that dispatches report, on their way to the host while nobody waits for them.
#pragma once

#include <atomic>
#include <list>

#include "webgpu/driver.hpp"
#include "webgpu/native/api.hpp"

namespace foveal::webgpu {

/// No submission may use a buffer that is being mapped, so each report in flight has its own. They
/// are used again once they have been read.
class ReportQueue {
 public:
  [[nodiscard]] bool has_spare() const { return !spare_.empty(); }
  /// Takes a buffer of one word that can be mapped.
  void add_spare(Handle buffer) { spare_.emplace_back().buffer = std::move(buffer); }

  /// Records the copy of `word` into a spare buffer, and its clearing.
  void record(WGPUCommandEncoder encoder, const Stretch& word);
  /// Starts to map that buffer, once the copy has been submitted.
  void send();

  /// Reports come when the device is polled.
  [[nodiscard]] bool have_all_come() const;
  Reports take();

 private:
  struct Entry {
    Handle buffer;
    /// Zero until the callback has run.
    std::atomic<WGPUMapAsyncStatus> status{};
  };

  /// In lists, since a callback holds the address of its entry.
  std::list<Entry> sent_;
  std::list<Entry> spare_;
};

/// Starts to map a buffer for reading. `status` gets the outcome, and has to last until then.
void map_for_reading(WGPUBuffer buffer, std::uint64_t bytes,
                     std::atomic<WGPUMapAsyncStatus>& status);

}  // namespace foveal::webgpu
