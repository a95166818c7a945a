#include "webgpu/native/reports.hpp"

#include <algorithm>
#include <cstring>

#include "core/fail.hpp"

namespace foveal::webgpu {
namespace {

constexpr std::uint64_t kWordBytes = sizeof(Reports::first);

}  // namespace

void map_for_reading(WGPUBuffer buffer, std::uint64_t bytes,
                     std::atomic<WGPUMapAsyncStatus>& status) {
  const auto note = [](WGPUMapAsyncStatus result, WGPUStringView /*message*/, void* noted,
                       void* /*unused*/) {
    *static_cast<std::atomic<WGPUMapAsyncStatus>*>(noted) = result;
  };
  status = WGPUMapAsyncStatus{};
  wgpu().BufferMapAsync(buffer, WGPUMapMode_Read, 0, bytes,
                        {nullptr, WGPUCallbackMode_AllowSpontaneous, note, &status, {}});
}

void ReportQueue::record(WGPUCommandEncoder encoder, const Stretch& word) {
  wgpu().CommandEncoderCopyBufferToBuffer(encoder, buffer_of(word.buffer), word.offset,
                                          buffer_of(spare_.front().buffer), 0, kWordBytes);
  wgpu().CommandEncoderClearBuffer(encoder, buffer_of(word.buffer), word.offset, kWordBytes);
}

void ReportQueue::send() {
  sent_.splice(sent_.end(), spare_, spare_.begin());
  map_for_reading(buffer_of(sent_.back().buffer), kWordBytes, sent_.back().status);
}

bool ReportQueue::have_all_come() const {
  return std::ranges::none_of(sent_,
                              [](const Entry& e) { return e.status == WGPUMapAsyncStatus{}; });
}

Reports ReportQueue::take() {
  Reports reports;
  while (!sent_.empty() && sent_.front().status != WGPUMapAsyncStatus{}) {
    spare_.splice(spare_.begin(), sent_, sent_.begin());
    if (spare_.front().status != WGPUMapAsyncStatus_Success) {
      fail(ErrorKind::device, "WebGPU mapped no buffer");
    }
    WGPUBuffer buffer = buffer_of(spare_.front().buffer);
    if (reports.first == 0) {
      std::memcpy(&reports.first, wgpu().BufferGetConstMappedRange(buffer, 0, kWordBytes),
                  kWordBytes);
    }
    wgpu().BufferUnmap(buffer);
  }
  reports.more_to_come = !sent_.empty();
  return reports;
}

}  // namespace foveal::webgpu
