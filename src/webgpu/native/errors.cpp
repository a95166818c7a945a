#include "webgpu/native/errors.hpp"

#include <optional>

#include "core/fail.hpp"

namespace foveal::webgpu {
namespace {

/// wgpu-native reports a full device as a validation error, with these words.
constexpr std::string_view kNoMemory = "Not enough memory";

bool mentions(std::optional<std::string_view> complaint, std::string_view words) {
  return complaint && complaint->find(words) != std::string_view::npos;
}

/// Takes the first error of a kind that arises during its life.
class Scope {
 public:
  Scope(WGPUDevice device, WGPUErrorFilter filter, std::optional<std::string>& error)
      : device_(device), error_(&error) {
    wgpu().DevicePushErrorScope(device, filter);
  }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  ~Scope() {
    const auto note = [](WGPUPopErrorScopeStatus /*status*/, WGPUErrorType type,
                         WGPUStringView message, void* to, void* /*unused*/) {
      if (type != WGPUErrorType_NoError)
        *static_cast<std::optional<std::string>*>(to) = text_of(message);
    };
    wgpu().DevicePopErrorScope(device_,
                               {nullptr, WGPUCallbackMode_AllowSpontaneous, note, error_, nullptr});
  }

 private:
  WGPUDevice device_;
  std::optional<std::string>* error_;
};

void expect_alive(WGPUDevice device) {
  // The lost callback belongs to the device's creator. But asked for a buffer without a usage, a
  // lost device names its loss, or else is silent.
  std::optional<std::string> complaint;
  {
    const Scope scope(device, WGPUErrorFilter_Validation, complaint);
    const WGPUBufferDescriptor useless{};
    wgpu().BufferRelease(wgpu().DeviceCreateBuffer(device, &useless));
  }
  if (!complaint || mentions(complaint, "device is lost")) fail_as_lost();
}

}  // namespace

void fail_as_lost() { fail(ErrorKind::device, "the WebGPU device is lost"); }

void fail_with(std::string_view complaint, std::string_view doing) {
  if (mentions(complaint, kNoMemory)) {
    fail(ErrorKind::out_of_memory, "WebGPU could not {}: out of memory", doing);
  }
  fail(ErrorKind::device, "WebGPU could not {}: {}", doing, complaint);
}

void expect_usable(WGPUDevice device, WGPUQueue queue, WGPUBuffer buffer) {
  // wgpuBufferGetMapState is not implemented. But a write beyond the end is refused for the
  // buffer's state before it is refused for its place.
  std::optional<std::string> complaint;
  {
    const Scope scope(device, WGPUErrorFilter_Validation, complaint);
    const std::uint32_t word = 0;
    wgpu().QueueWriteBuffer(queue, buffer, wgpu().BufferGetSize(buffer), &word, sizeof word);
  }
  const bool is_mapped = mentions(complaint, "unmapped");
  if (!is_mapped && !mentions(complaint, "destroyed")) return;
  bad_value("an array's WebGPU buffer is {}, expected one that the queue may use",
            is_mapped ? "mapped" : "destroyed");
}

void checked(WGPUDevice device, std::string_view doing, const std::function<void()>& work) {
  std::optional<std::string> exhausted;
  std::optional<std::string> invalid;
  {
    const Scope memory(device, WGPUErrorFilter_OutOfMemory, exhausted);
    const Scope validation(device, WGPUErrorFilter_Validation, invalid);
    work();
  }
  if (exhausted) fail_with(kNoMemory, doing);
  if (!mentions(invalid, kNoMemory)) expect_alive(device);
  if (invalid) fail_with(*invalid, doing);
}

}  // namespace foveal::webgpu
