// The words that dispatches report, on their way to the host while nobody waits for them.
#pragma once

#include <deque>

#include "webgpu/native/mapping.hpp"

namespace foveal::webgpu {

/// No submission may use a buffer that is being mapped, so each report in flight has its own. They
/// are used again once they have been read.
class ReportQueue {
 public:
  [[nodiscard]] bool has_spare() const { return !spare_.empty(); }
  /// Takes a buffer of one word that can be mapped.
  void add_spare(Handle buffer) { spare_.push_back(std::move(buffer)); }

  /// Records the copy of `word` into a spare buffer, and its clearing.
  void record(WGPUCommandEncoder encoder, const Stretch& word);
  /// Starts to map that buffer, once the copy has been submitted.
  void send(WGPUDevice device);

  /// How many of the earliest reports have come.
  [[nodiscard]] size_t arrived(bool waits) const;
  Reports take(size_t count);

 private:
  std::deque<Mapping> sent_;
  std::vector<Handle> spare_;
};

}  // namespace foveal::webgpu
