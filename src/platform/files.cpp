#include "platform/files.hpp"

#include <fmt/format.h>

#include <cerrno>
#include <fstream>
#include <random>

#include "foveal/doctor.hpp"
#include "platform/environment.hpp"

namespace foveal {

namespace fs = std::filesystem;

fs::path cache_dir() {
  for (const auto& [variable, below] : {std::pair{"FOVEAL_CACHE_DIR", ""},
                                        {"XDG_CACHE_HOME", "foveal"},
                                        {"LOCALAPPDATA", "foveal"},
                                        {"HOME", ".cache/foveal"}}) {
    const fs::path folder = platform::path_of(platform::variable(variable));
    if (!folder.empty()) return *below == '\0' ? folder : folder / below;
  }
  return {};
}

void write_atomically(const fs::path& path, std::string_view text) {
  fs::create_directories(path.parent_path());
  std::random_device entropy;
  const fs::path draft = fs::path(path) += fmt::format(".{:08x}{:08x}", entropy(), entropy());
  std::ofstream file(draft, std::ios::binary);
  file << text;
  file.close();
  std::error_code error;
  if (file) {
    fs::rename(draft, path, error);
  } else {
    error.assign(errno, std::generic_category());
  }
  if (file && !error) return;
  std::error_code ignored;
  fs::remove(draft, ignored);
  throw fs::filesystem_error("cannot write", path, error);
}

std::optional<std::string> read_start(const fs::path& path, std::size_t bytes) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  std::string text(bytes, '\0');
  text.resize(file.read(text.data(), std::ssize(text)).gcount());
  return text;
}

}  // namespace foveal
