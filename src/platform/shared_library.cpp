#include "platform/shared_library.hpp"

#include <fmt/format.h>

#include "foveal/error.hpp"

#ifdef _WIN32
#include <windows.h>
// It needs the header above.
#include <psapi.h>

#include <vector>

#include "platform/environment.hpp"
#else
#include <dlfcn.h>
#endif

namespace foveal::platform {

#ifdef _WIN32

SharedLibrary::SharedLibrary(const std::string& file) : file_(file) {
  std::filesystem::path path = path_of(file).make_preferred();
  // These flags keep the working folder out of the search, and take no relative path.
  DWORD places = LOAD_LIBRARY_SEARCH_DEFAULT_DIRS;
  if (path.has_parent_path()) {
    path = std::filesystem::absolute(path);
    places |= LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR;
  }
  handle_ = LoadLibraryExW(path.c_str(), nullptr, places);
  if (handle_ == nullptr) failure_ = fmt::format("{}: Windows error {}", file, GetLastError());
}

bool SharedLibrary::is_loaded(const std::string& file) {
  return GetModuleHandleW(path_of(file).make_preferred().c_str()) != nullptr;
}

std::string SharedLibrary::file_name(std::string_view name) { return fmt::format("{}.dll", name); }

void* SharedLibrary::find(const char* name) const {
  if (failure_) return nullptr;
  std::vector<HMODULE> modules{static_cast<HMODULE>(handle_)};
  if (handle_ == nullptr) {
    DWORD bytes = 0;
    K32EnumProcessModules(GetCurrentProcess(), nullptr, 0, &bytes);
    modules.resize(bytes / sizeof(HMODULE));
    K32EnumProcessModules(GetCurrentProcess(), modules.data(), bytes, &bytes);
  }
  for (HMODULE module : modules) {
    if (const FARPROC found = GetProcAddress(module, name)) return reinterpret_cast<void*>(found);
  }
  return nullptr;
}

#else

SharedLibrary::SharedLibrary(const std::string& file)
    : file_(file), handle_(dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) failure_ = dlerror();
}

bool SharedLibrary::is_loaded(const std::string& file) {
  return dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL | RTLD_NOLOAD) != nullptr;
}

std::string SharedLibrary::file_name(std::string_view name) {
#ifdef __APPLE__
  return fmt::format("lib{}.dylib", name);
#else
  return fmt::format("lib{}.so", name);
#endif
}

void* SharedLibrary::find(const char* name) const {
  return failure_ ? nullptr : dlsym(handle_ != nullptr ? handle_ : RTLD_DEFAULT, name);
}

#endif

SharedLibrary::Symbol SharedLibrary::operator[](const char* name) const {
  if (failure_) throw Error(ErrorKind::unsupported, "it cannot load " + *failure_);
  void* address = find(name);
  if (address == nullptr) {
    throw Error(ErrorKind::unsupported, fmt::format("it cannot use {}: it has no {}", file_, name));
  }
  return {address};
}

}  // namespace foveal::platform
