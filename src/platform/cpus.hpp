// The CPUs that the process may use: its affinity mask, and its control groups' quota.
#pragma once

#include <filesystem>
#include <optional>

namespace foveal::platform {

/// How many threads can run at once without being throttled. At least 1.
int usable_cpus();

/// The least CPU quota of the process's cgroup and those above it, in v1 or v2, as a number of
/// CPUs. `proc` has the files `cgroup` and `mountinfo`.
std::optional<double> cpu_quota(const std::filesystem::path& proc = "/proc/self");

/// Negative where the system does not tell.
int current_cpu();

/// Moves the calling thread to another CPU of its affinity mask, if it is on `cpu`.
void move_away_from(int cpu);

}  // namespace foveal::platform
