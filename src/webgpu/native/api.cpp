#include "webgpu/native/api.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <mutex>

#include "core/fail.hpp"

namespace foveal::webgpu {
namespace {

/// Enumerations and structures change between releases of wgpu-native.
constexpr unsigned kRelease = 29;

#ifdef __APPLE__
constexpr const char* kLibraryName = "libwgpu_native.dylib";
#else
constexpr const char* kLibraryName = "libwgpu_native.so";
#endif

std::mutex suggesting;

std::string& suggested() {
  static std::string path = kLibraryName;
  return path;
}

void* open_library() {
  // A caller's device only works with the copy of the library that made it.
  if (dlsym(RTLD_DEFAULT, "wgpuGetVersion") != nullptr) return RTLD_DEFAULT;
  const std::scoped_lock lock(suggesting);
  const char* named = std::getenv("FOVEAL_WEBGPU_LIBRARY");
  void* library =
      dlopen(named != nullptr && *named != '\0' ? named : suggested().c_str(), RTLD_NOW);
  if (library != nullptr) return library;
  fail(ErrorKind::unsupported,
       "wgpu-native {} could not be loaded ({}); `pip install foveal[webgpu]` brings it, or "
       "FOVEAL_WEBGPU_LIBRARY names it",
       kRelease, dlerror());
}

template <class Function>
void find(void* library, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  if (function != nullptr) return;
  fail(ErrorKind::unsupported, "the WebGPU library has no {}, expected wgpu-native {}", symbol,
       kRelease);
}

Api load() {
  void* library = open_library();
  decltype(&wgpuGetVersion) version = nullptr;
  find(library, "wgpuGetVersion", version);
  // A build from source has no version.
  if (const unsigned release = version() >> 24; release != kRelease && release != 0) {
    fail(ErrorKind::unsupported, "wgpu-native is release {}, expected {}", release, kRelease);
  }
  Api api;
#define FOVEAL_FIND(name) find(library, "wgpu" #name, api.name);
  FOVEAL_WEBGPU_FUNCTIONS(FOVEAL_FIND)
#undef FOVEAL_FIND
  return api;
}

}  // namespace

const Api& wgpu() {
  static const Api api = load();
  return api;
}

void suggest_library(const std::filesystem::path& path) {
  const std::scoped_lock lock(suggesting);
  suggested() = path.string();
}

}  // namespace foveal::webgpu
