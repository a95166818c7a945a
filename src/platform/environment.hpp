// The process's variables and paths as UTF-8, which is not Windows's own encoding of them.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace foveal::platform {

/// An environment variable's present value. Empty if it is not set.
std::string variable(const char* name);

inline std::filesystem::path path_of(std::string_view text) {
  return std::u8string(text.begin(), text.end());
}

inline std::string text_of(const std::filesystem::path& path) {
  const std::u8string text = path.u8string();
  return {text.begin(), text.end()};
}

}  // namespace foveal::platform
