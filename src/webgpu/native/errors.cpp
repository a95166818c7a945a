#include "webgpu/native/errors.hpp"

#include "core/fail.hpp"
#include "webgpu/native/implementation.hpp"

namespace foveal::webgpu {
namespace {

/// wgpu-native reports a full device as a validation error, with these words.
constexpr const char* kNoMemory = "Not enough memory";

/// Takes the first error of a kind that arises during its life.
class Scope {
 public:
  Scope(WGPUDevice device, WGPUErrorFilter filter, Complaint& complaint)
      : device_(device), complaint_(&complaint) {
    wgpu().DevicePushErrorScope(device, filter);
  }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  ~Scope() {
    const auto note = [](WGPUPopErrorScopeStatus /*status*/, WGPUErrorType type,
                         WGPUStringView message, void* to, void* /*unused*/) {
      if (type != WGPUErrorType_NoError) *static_cast<Complaint*>(to) = text_of(message);
    };
    implementation().pop_error_scope(
        device_, {nullptr, WGPUCallbackMode_AllowSpontaneous, note, complaint_, nullptr});
  }

 private:
  WGPUDevice device_;
  Complaint* complaint_;
};

}  // namespace

Complaint complaint_about(WGPUDevice device, WGPUErrorFilter filter,
                          const std::function<void()>& work) {
  Complaint complaint;
  {
    const Scope scope(device, filter, complaint);
    work();
  }
  return complaint;
}

bool mentions(const Complaint& complaint, std::string_view words) {
  return complaint && complaint->find(words) != std::string::npos;
}

void fail_with(const std::string& complaint, std::string_view doing) {
  if (mentions(complaint, kNoMemory) || mentions(complaint, "OUT_OF_DEVICE_MEMORY")) {
    fail(ErrorKind::out_of_memory, "WebGPU could not {}: out of memory", doing);
  }
  fail(ErrorKind::device, "WebGPU could not {}: {}", doing, complaint);
}

void expect_usable(WGPUDevice device, WGPUQueue queue, WGPUBuffer buffer) {
  const Complaint complaint = complaint_about(device, WGPUErrorFilter_Validation,
                                              [&] { implementation().probe(queue, buffer); });
  const bool is_destroyed = mentions(complaint, "destroyed");
  if (!is_destroyed && !mentions(complaint, "map")) return;
  bad_value("an array's WebGPU buffer is {}, expected one that the queue may use",
            is_destroyed ? "destroyed" : "mapped");
}

void checked(WGPUDevice device, std::string_view doing, const std::function<void()>& work) {
  Complaint exhausted;
  Complaint invalid;
  {
    const Scope memory(device, WGPUErrorFilter_OutOfMemory, exhausted);
    const Scope validation(device, WGPUErrorFilter_Validation, invalid);
    work();
  }
  if (exhausted || mentions(invalid, kNoMemory)) fail_with(kNoMemory, doing);
  if (implementation().is_lost(device)) fail(ErrorKind::device, "the WebGPU device is lost");
  if (invalid) fail_with(*invalid, doing);
}

}  // namespace foveal::webgpu
