// Small files in the cache folder, which several processes share without a lock.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace foveal {

/// FNV-1a: unlike std::hash it is the same in every build.
inline std::uint64_t stable_hash(std::string_view text) {
  std::uint64_t hash = 0xCBF29CE484222325U;
  for (const char c : text) hash = (hash ^ static_cast<std::uint8_t>(c)) * 0x100000001B3U;
  return hash;
}

/// Makes the folders too. Readers see the old file or the new one, even if the writer is killed.
void write_atomically(const std::filesystem::path& path, std::string_view text);

/// At most `bytes` of a file, or nothing if it cannot be opened.
std::optional<std::string> read_start(const std::filesystem::path& path, std::size_t bytes);

}  // namespace foveal
