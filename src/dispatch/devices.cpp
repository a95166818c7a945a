#include "foveal/devices.hpp"

#include "core/route.hpp"

namespace foveal {

std::vector<RouteInfo> routes() {
  std::vector<RouteInfo> all;
  for (const Backend* backend : backends()) {
    for (const Route& route : backend->routes()) {
      all.push_back({std::string(route.name), std::string(route.summary), route.evidence,
                     route.features().names()});
    }
  }
  return all;
}

std::vector<DeviceInfo> devices() {
  std::vector<DeviceInfo> all;
  for (const Backend* backend : backends()) {
    int index = 0;
    for (const std::string& device_name : backend->device_names()) {
      DeviceInfo info{{backend->kind(), index++}, device_name, {}};
      for (const Route& route : backend->routes()) {
        if (!route.unavailable(info.device)) info.routes.emplace_back(route.name);
      }
      all.push_back(std::move(info));
    }
  }
  return all;
}

std::string_view name(Evidence evidence) {
  if (evidence == Evidence::hardware) return "hardware";
  return evidence == Evidence::emulated ? "emulated" : "compiled";
}

std::string_view version() { return FOVEAL_VERSION; }

}  // namespace foveal
