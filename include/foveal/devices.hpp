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

FOVEAL_API std::string_view name(Evidence evidence);
FOVEAL_API std::string_view version();

}  // namespace foveal
