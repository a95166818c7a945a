// Each record is a file of its own that appears by a rename. Processes therefore need no lock, and
// none can undo the record of another route or device.
#include "dispatch/doctor_records.hpp"

#include "core/fail.hpp"
#include "foveal/doctor.hpp"
#include "platform/files.hpp"
#include "tuning/memo.hpp"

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

/// Whether each route has passed on each device.
tuning::Memo<bool> records;

uint64_t id_of(const Route& route, Device device) {
  return tuning::hash_of({static_cast<int64_t>(stable_hash(route.name)),
                          static_cast<int64_t>(device.kind), device.index});
}

}  // namespace

bool load_record(const Route& route, Device device) {
  if (cache_dir().empty()) return false;
  const Record record(route, device);
  return read_start(record.path, record.text.size() + 1) == record.text;
}

void store_record(const Route& route, Device device, bool passed) {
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
    records.put(id_of(route, each), load_record(route, each));
  }
}

Evidence evidence_on(const Route& route, Device device) {
  if (route.evidence == Evidence::hardware) return route.evidence;
  const bool has_passed =
      records.find_or(id_of(route, device), [&] { return load_record(route, device); });
  return has_passed ? Evidence::hardware : route.evidence;
}

}  // namespace foveal
