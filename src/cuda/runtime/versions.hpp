// Which GPUs and drivers a build of the kernels runs on. Nothing here needs CUDA's headers.
#pragma once

#include <fmt/format.h>

#include <string>

namespace foveal::cuda {

/// The architecture whose own instructions a GPU has too: the B300 has the B200's.
constexpr int family_of(int architecture) { return architecture == 103 ? 100 : architecture; }

/// Why a driver is too old for a runtime. The versions are CUDA's, such as 12090, and 0 is no
/// driver.
inline std::string driver_shortfall(int driver, int runtime) {
  const auto text = [](int version) {
    return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
  };
  // A runtime needs the first driver of its major version.
  const int major = runtime / 1000;
  const std::string needed = major == 12   ? "driver 525"
                             : major == 13 ? "driver 580"
                                           : fmt::format("a driver for CUDA {}.0", major);
  return fmt::format(
      "{}, and this build's CUDA {} needs {} or newer",
      driver == 0 ? "there is no NVIDIA driver" : "the driver is for CUDA " + text(driver),
      text(runtime), needed);
}

}  // namespace foveal::cuda
