// Makes the Vulkan driver under Dawn fail on demand, whichever driver it is.
#pragma once

#include <string>

#include "webgpu/native/implementation.hpp"

namespace foveal::verify {

/// Values of `VkResult`.
enum class VulkanError { out_of_memory = -2, lost = -4 };

/// An adapter whose devices a `Fault` reaches. Null without Vulkan on Linux.
webgpu::OwnedAdapter fallible_adapter();

/// During its life, one call that may return `error` does so. A loss then fails all such calls.
class Fault {
 public:
  /// Spares `spared` calls first, of the function that is named or else of any.
  explicit Fault(VulkanError error, int spared = 0, const std::string& function = "");
  Fault(const Fault&) = delete;
  Fault& operator=(const Fault&) = delete;
  ~Fault();

  /// The function that failed first, if one has.
  [[nodiscard]] static std::string struck();
};

}  // namespace foveal::verify
