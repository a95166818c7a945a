#include "tuning/store.hpp"

#include "core/fail.hpp"
#include "foveal/doctor.hpp"
#include "foveal/tuning.hpp"
#include "platform/environment.hpp"
#include "platform/files.hpp"
#include "tuning/memo.hpp"

namespace foveal::tuning {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMagic = "foveal tuning ";
constexpr std::string_view kFormatLine = "foveal tuning 1\n";
/// The release that numbered the variants. Later ones only add to them, and so read its entries.
constexpr std::string_view kVariantsVersion = "0.1.0";
constexpr size_t kLongestEntry = 4096;

fs::path folder_of(Section section) {
  return cache_dir() / "tuning" / (section == Section::routes ? "routes" : "gemms");
}

fs::path path_of(Section section, std::string_view key) {
  return folder_of(section) / fmt::format("{:016x}", stable_hash(key));
}

std::string heading(std::string_view key) {
  return fmt::format("{}key {}\nwinner ", kFormatLine, key);
}

std::string sealed(const std::string& body) {
  return fmt::format("{}\ncheck {:016x}\n", body, stable_hash(body));
}

}  // namespace

std::string device_key(const Backend& backend, Device device) {
  const std::string driver = backend.driver_version();
  return fmt::format("{} {}; Foveal {}{}{}", name(device.kind),
                     backend.device_names().at(device.index), kVariantsVersion,
                     driver.empty() ? "" : "; driver ", driver);
}

std::optional<std::string> load_entry(Section section, std::string_view key) {
  if (cache_dir().empty()) return std::nullopt;
  const std::optional<std::string> text = read_start(path_of(section, key), kLongestEntry);
  if (!text) return std::nullopt;
  const std::string body = text->substr(0, text->rfind("\ncheck "));
  // Only the first words are common to all formats.
  if (text->starts_with(kMagic) && !text->starts_with(kFormatLine)) {
    warn_of_entry(section, key, "has another version's format");
  } else if (*text != sealed(body)) {
    warn_of_entry(section, key, "is damaged");
  } else if (!body.starts_with(heading(key))) {
    warn_of_entry(section, key, "belongs to another device, version or shape");
  } else {
    return body.substr(heading(key).size());
  }
  return std::nullopt;
}

bool save_entry(Section section, std::string_view key, std::string_view winner) {
  if (cache_dir().empty()) return false;
  try {
    write_atomically(path_of(section, key), sealed(heading(key).append(winner)));
    return true;
  } catch (const fs::filesystem_error&) {
    return false;
  }
}

bool has_entries(Section section) {
  std::error_code error;
  return !cache_dir().empty() && !fs::is_empty(folder_of(section), error) && !error;
}

void warn_of_entry(Section section, std::string_view key, std::string_view why) {
  const std::string line =
      fmt::format("foveal: warning: ignoring the tuning entry {}: it {}. Tuning replaces it.\n",
                  platform::text_of(path_of(section, key)), why);
  std::fputs(line.c_str(), stderr);
}

}  // namespace foveal::tuning

void foveal::clear_tuning() {
  if (!cache_dir().empty()) {
    for (const auto section : {tuning::Section::routes, tuning::Section::gemms}) {
      std::filesystem::remove_all(tuning::folder_of(section));
    }
  }
  ++tuning::generation;
}
