#include "platform/environment.hpp"

#ifdef _WIN32
#include <windows.h>
#else
#include <cstdlib>
#endif

namespace foveal::platform {

std::string variable(const char* name) {
#ifdef _WIN32
  // `getenv` reads a copy, which misses what Python sets through another C runtime.
  const std::filesystem::path wide_name = path_of(name);
  std::wstring value;
  for (DWORD size = 1; size > value.size();) {
    value.resize(size);
    size = GetEnvironmentVariableW(wide_name.c_str(), value.data(), size);
    if (size < value.size()) value.resize(size);
  }
  return text_of(value);
#else
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
#endif
}

}  // namespace foveal::platform
