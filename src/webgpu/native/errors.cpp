#include "webgpu/native/errors.hpp"

#include <optional>

#include "core/fail.hpp"

namespace foveal::webgpu {
namespace {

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

}  // namespace

void expect_alive(WGPUDevice device) {
  // The lost callback belongs to the device's creator. But a lost device reports no errors, not
  // even that of a buffer without a usage.
  std::optional<std::string> complaint;
  {
    const Scope scope(device, WGPUErrorFilter_Validation, complaint);
    const WGPUBufferDescriptor useless{};
    wgpu().BufferRelease(wgpu().DeviceCreateBuffer(device, &useless));
  }
  if (!complaint) fail(ErrorKind::device, "the WebGPU device is lost");
}

void checked(WGPUDevice device, std::string_view doing, const std::function<void()>& work) {
  std::optional<std::string> exhausted;
  std::optional<std::string> invalid;
  {
    const Scope memory(device, WGPUErrorFilter_OutOfMemory, exhausted);
    const Scope validation(device, WGPUErrorFilter_Validation, invalid);
    work();
  }
  // wgpu-native reports a full device to the validation scope.
  if (invalid && invalid->find("Not enough memory") != std::string::npos) exhausted = invalid;
  if (exhausted) fail(ErrorKind::out_of_memory, "WebGPU could not {}: out of memory", doing);
  expect_alive(device);
  if (invalid) fail(ErrorKind::device, "WebGPU could not {}: {}", doing, *invalid);
}

}  // namespace foveal::webgpu
