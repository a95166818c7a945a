#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "foveal/tensor.hpp"

namespace foveal {

/// Where a route has passed the conformance suite, from the weakest evidence to the strongest.
enum class Evidence { compiled, emulated, hardware };

struct RouteInfo {
  std::string name;
  std::string summary;
  Evidence evidence = Evidence::compiled;
  /// The options and formats that it serves.
  std::vector<std::string> features{};
};

struct DeviceInfo {
  Device device;
  std::string name;
  /// The routes that this device can run.
  std::vector<std::string> routes;
};

/// Every route in this build, whether or not its device is present.
FOVEAL_API std::vector<RouteInfo> routes();

/// Every device that a back end in this build can use.
FOVEAL_API std::vector<DeviceInfo> devices();

/// Waits for the work on every GPU that Foveal has used, and throws if a kernel found a length,
/// offset, page or index out of range. Without this the device's next call throws.
FOVEAL_API void check();

FOVEAL_API std::string_view name(Evidence evidence);
FOVEAL_API std::string_view version();

}  // namespace foveal
