// POSIX's functions for the environment, which the tests use on Windows too.
#pragma once

#include <cstdlib>

#ifdef _WIN32
#include "platform/environment.hpp"

inline int setenv(const char* name, const char* value, int /*overwrite*/) {
  using foveal::platform::path_of;
  return _wputenv_s(path_of(name).c_str(), path_of(value).c_str());
}
inline int unsetenv(const char* name) { return setenv(name, "", 1); }
#endif
