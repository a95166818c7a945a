// Checking a route on this machine's own device. Where a route with better evidence can serve a
// call, the planner chooses one without hardware evidence only after it has passed this check.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "foveal/tensor.hpp"

namespace foveal {

struct Checkup {
  Device device;
  /// How many calls the route accepted. Each ran on all of the route's variants.
  int cases = 0;
  /// The largest mean error of a call, as a share of the contract's tolerance.
  double error = 0;
  /// For each wrong call: its shapes and options, the variants and the rows that are wrong.
  std::vector<std::string> failures;

  [[nodiscard]] bool passed() const { return cases > 0 && failures.empty(); }
};

/// Holds a route against the reference for a few seconds, and records nothing. A faulty route may
/// hang or crash, so call this in a child process with a time limit. Throws if the device is absent
/// or cannot run the route.
FOVEAL_API Checkup check_route(std::string_view route, int device_index = 0);

/// Records that a route passed, for this version of Foveal on this model of device, or withdraws
/// the record. Other processes that already use the route go by it from their next start. Throws
/// `std::filesystem::filesystem_error` if `cache_dir()` cannot be written.
FOVEAL_API void record_check(std::string_view route, int device_index, bool passed);

FOVEAL_API bool has_passed(std::string_view route, int device_index = 0);

/// `FOVEAL_CACHE_DIR`, else `foveal` in `XDG_CACHE_HOME`, `LOCALAPPDATA` or `~/.cache`. Empty if
/// the environment names none of them.
FOVEAL_API std::filesystem::path cache_dir();

}  // namespace foveal
