#include "webgpu/native/reports.hpp"

namespace foveal::webgpu {
namespace {

constexpr std::uint64_t kWordBytes = sizeof(Reports::first);

}  // namespace

void ReportQueue::record(WGPUCommandEncoder encoder, const Stretch& word) {
  wgpu().CommandEncoderCopyBufferToBuffer(encoder, buffer_of(word.buffer), word.offset,
                                          buffer_of(spare_.back()), 0, kWordBytes);
  wgpu().CommandEncoderClearBuffer(encoder, buffer_of(word.buffer), word.offset, kWordBytes);
}

void ReportQueue::send(WGPUDevice device) {
  sent_.emplace_back(device, spare_.back(), kWordBytes);
  spare_.pop_back();
}

size_t ReportQueue::arrived(bool waits) const {
  size_t count = 0;
  while (count < sent_.size() && sent_[count].has_ended(waits)) ++count;
  return count;
}

Reports ReportQueue::take(size_t count) {
  Reports reports;
  for (size_t n = 0; n < count; ++n) {
    const Mapping earliest = std::move(sent_.front());
    sent_.pop_front();
    std::uint32_t word = 0;
    spare_.push_back(earliest.finish(&word));
    if (reports.first == 0) reports.first = word;
  }
  reports.more_to_come = !sent_.empty();
  return reports;
}

}  // namespace foveal::webgpu
