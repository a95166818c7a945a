#include "webgpu/native/api.hpp"

#include <mutex>

#include "core/fail.hpp"
#include "platform/environment.hpp"
#include "platform/shared_library.hpp"

namespace foveal::webgpu {
namespace {

using platform::SharedLibrary;

/// Enumerations and structures change between releases of wgpu-native.
constexpr unsigned kRelease = 29;

std::mutex suggesting;

std::string& suggested() {
  static std::string path = SharedLibrary::file_name("wgpu_native");
  return path;
}

SharedLibrary open_library() {
  // A caller's device only works with the copy of the library that made it.
  if (SharedLibrary own = SharedLibrary::of_process(); own.find("wgpuGetVersion") != nullptr) {
    return own;
  }
  const std::scoped_lock lock(suggesting);
  const std::string named = platform::variable("FOVEAL_WEBGPU_LIBRARY");
  SharedLibrary library(named.empty() ? suggested() : named);
  if (!library.failure()) return library;
  fail(ErrorKind::unsupported,
       "wgpu-native {} could not be loaded ({}); `pip install foveal[webgpu]` brings it, or "
       "FOVEAL_WEBGPU_LIBRARY names it",
       kRelease, *library.failure());
}

template <class Function>
void find(const SharedLibrary& library, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(library.find(symbol));
  if (function != nullptr) return;
  fail(ErrorKind::unsupported, "the WebGPU library has no {}, expected wgpu-native {}", symbol,
       kRelease);
}

Api load() {
  const SharedLibrary library = open_library();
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
  static Api api = load();
  return api;
}

void suggest_library(const std::filesystem::path& path) {
  const std::scoped_lock lock(suggesting);
  suggested() = platform::text_of(path);
}

}  // namespace foveal::webgpu
