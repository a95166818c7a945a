// The tuning cache on disk. Each entry is a file of its own that appears by a rename, so processes
// need no lock, and none can lose or tear the entry of another.
#pragma once

#include "core/backend.hpp"

namespace foveal::tuning {

/// Each has a folder of its own.
enum class Section { routes, gemms };

/// How every key starts: the device's model, and the versions of the variants and of the driver.
std::string device_key(const Backend& backend, Device device);

/// The winner stored under `key`. An entry that is damaged, of another format or of another key
/// gives a warning and nothing.
std::optional<std::string> load_entry(Section section, std::string_view key);

/// Whether it was written. A folder that cannot be written is no error.
bool save_entry(Section section, std::string_view key, std::string_view winner);

bool has_entries(Section section);

/// Says on standard error that the entry under `key` is ignored. `why` completes "it ...".
void warn_of_entry(Section section, std::string_view key, std::string_view why);

}  // namespace foveal::tuning
