#include "platform/cpus.hpp"

#ifdef __linux__
#include <sched.h>
#elif defined(_WIN32)
#include <windows.h>
#endif

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>

namespace foveal::platform {
namespace {

namespace fs = std::filesystem;

int cpus_in_affinity_mask() {
#ifdef __linux__
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof(cpus), &cpus) == 0) return CPU_COUNT(&cpus);
#elif defined(_WIN32)
  // A mask covers one group of 64 CPUs, so it only counts where it leaves some out.
  DWORD_PTR allowed = 0;
  DWORD_PTR all = 0;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
  if (allowed != all) return std::popcount(allowed);
#endif
  return std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
}

/// Whether a list with commas names cgroup v1's CPU controller.
bool lists_cpu(const std::string& list) {
  return ("," + list + ",").find(",cpu,") != std::string::npos;
}

/// `mountinfo` writes a path's spaces and backslashes as a backslash and three octal digits.
fs::path unescaped(std::string path) {
  for (size_t at = 0; (at = path.find('\\', at)) != std::string::npos; ++at) {
    path.replace(at, 4, 1,
                 static_cast<char>(std::strtol(path.substr(at + 1, 3).c_str(), nullptr, 8)));
  }
  return path;
}

/// Lines are `number:controllers:path`, and v2's has no controllers.
std::optional<fs::path> own_group(const fs::path& proc, bool is_v2) {
  std::ifstream groups(proc / "cgroup");
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    if (is_v2 ? controllers.empty() : lists_cpu(controllers)) return path;
  }
  return std::nullopt;
}

/// A group without a quota has "max" in v2 and -1 in v1.
std::optional<double> quota_in(const fs::path& folder, bool is_v2) {
  double quota = 0;
  double period = 0;
  if (is_v2) {
    std::ifstream(folder / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

}  // namespace

std::optional<double> cpu_quota(const fs::path& proc) {
  std::optional<double> least;
  std::ifstream mounts(proc / "mountinfo");
  // Lines are `id parent device root folder ... - type source options`.
  for (std::string line; std::getline(mounts, line);) {
    std::istringstream fields(line);
    std::string skipped, root, folder, type, options;
    fields >> skipped >> skipped >> skipped >> root >> folder;
    while (fields >> skipped && skipped != "-") {
    }
    fields >> type >> skipped >> options;
    const bool is_v2 = type == "cgroup2";
    if (!is_v2 && !(type == "cgroup" && lists_cpu(options))) continue;
    const std::optional<fs::path> group = own_group(proc, is_v2);
    if (!group) continue;
    // A container mounts only its own part of the tree, which starts at `root`.
    fs::path below = group->lexically_relative(unescaped(root));
    if (!below.empty() && *below.begin() == "..") below.clear();
    for (;; below = below.parent_path()) {
      if (const auto quota = quota_in(unescaped(folder) / below, is_v2)) {
        least = std::min(least.value_or(*quota), *quota);
      }
      if (!below.has_relative_path()) break;
    }
  }
  return least;
}

int usable_cpus() {
  const double cpus = cpus_in_affinity_mask();
  return static_cast<int>(std::clamp(cpu_quota().value_or(cpus), 1.0, cpus));
}

int current_cpu() {
#ifdef __linux__
  return sched_getcpu();
#else
  return -1;
#endif
}

void move_away_from([[maybe_unused]] int cpu) {
#ifdef __linux__
  cpu_set_t allowed;
  if (cpu < 0 || cpu != current_cpu() || sched_getaffinity(0, sizeof(allowed), &allowed) != 0)
    return;
  cpu_set_t others = allowed;
  CPU_CLR(cpu, &others);
  if (sched_setaffinity(0, sizeof(others), &others) == 0) {
    sched_setaffinity(0, sizeof(allowed), &allowed);
  }
#endif
}

}  // namespace foveal::platform
