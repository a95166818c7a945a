// Each pass is a file of its own that appears by a rename. Processes therefore need no lock, and
// none can undo the pass of another route or device.
#include "core/passes.hpp"

#include <atomic>
#include <cstdlib>

#include "core/fail.hpp"
#include "core/files.hpp"
#include "foveal/doctor.hpp"

namespace foveal {
namespace {

namespace fs = std::filesystem;

constexpr int kRecordFormat = 1;

struct Record {
  Record(const Route& route, Device device)
      : text(fmt::format("foveal pass {}\nversion {}\nroute {}\ndevice {}\n", kRecordFormat,
                         version(), route.name,
                         backend_for(device.kind).device_names().at(device.index))),
        path(cache_dir() / "passes" / fmt::format("{}-{:016x}", route.name, stable_hash(text))) {}

  std::string text;
  fs::path path;
};

/// A list that only grows at its head and takes no lock, which a `fork` could leave held.
struct Known {
  std::string route;
  Device device;
  bool passed = false;
  const Known* next = nullptr;
};
std::atomic<const Known*> newest = nullptr;

bool remember(const Route& route, Device device, bool passed) {
  auto* known = new Known{std::string(route.name), device, passed, newest};
  while (!newest.compare_exchange_weak(known->next, known)) {
  }
  return passed;
}

bool recall(const Route& route, Device device) {
  for (const Known* known = newest; known != nullptr; known = known->next) {
    if (known->device == device && known->route == route.name) return known->passed;
  }
  return remember(route, device, load_pass(route, device));
}

}  // namespace

fs::path cache_dir() {
  for (const auto& [variable, below] : {std::pair{"FOVEAL_CACHE_DIR", ""},
                                        {"XDG_CACHE_HOME", "foveal"},
                                        {"LOCALAPPDATA", "foveal"},
                                        {"HOME", ".cache/foveal"}}) {
    const char* folder = std::getenv(variable);
    if (folder == nullptr || *folder == '\0') continue;
    return *below == '\0' ? fs::path(folder) : fs::path(folder) / below;
  }
  return {};
}

bool load_pass(const Route& route, Device device) {
  if (cache_dir().empty()) return false;
  const Record record(route, device);
  return read_start(record.path, record.text.size() + 1) == record.text;
}

void store_pass(const Route& route, Device device, bool passed) {
  if (cache_dir().empty()) {
    throw fs::filesystem_error("neither FOVEAL_CACHE_DIR nor HOME is set",
                               std::make_error_code(std::errc::no_such_file_or_directory));
  }
  const Record record(route, device);
  if (passed) {
    write_atomically(record.path, record.text);
  } else {
    fs::remove(record.path);
  }
  // Devices of one model share the record.
  const auto count = static_cast<int>(backend_for(device.kind).device_names().size());
  for (Device each{device.kind, 0}; each.index < count; ++each.index) {
    remember(route, each, load_pass(route, each));
  }
}

Evidence evidence_on(const Route& route, Device device) {
  if (route.evidence == Evidence::hardware || recall(route, device)) return Evidence::hardware;
  return route.evidence;
}

}  // namespace foveal
