#include "webgpu/native/api.hpp"

#include <mutex>

#include "core/fail.hpp"
#include "platform/environment.hpp"
#include "webgpu/native/implementation.hpp"

namespace foveal::webgpu {
namespace {

using platform::SharedLibrary;

struct Suggestion {
  std::string path{};
  GetProcAddress dawn = nullptr;
};

std::mutex suggesting;

Suggestion& suggested() {
  static Suggestion suggestion;
  return suggestion;
}

struct Loaded {
  Api api{};
  std::unique_ptr<Implementation> implementation;
};

template <class Lookup>
Loaded load_with(Lookup lookup, std::unique_ptr<Implementation> (*create)(const Finder&)) {
  const Finder find = [&](const char* symbol) -> SharedLibrary::Symbol {
    if (void* address = lookup(symbol)) return {address};
    fail(ErrorKind::unsupported, "the WebGPU library has no {}, expected Dawn or wgpu-native 29",
         symbol);
  };
  Loaded loaded{.implementation = create(find)};
#define FOVEAL_FIND(name) loaded.api.name = find("wgpu" #name);
  FOVEAL_WEBGPU_FUNCTIONS(FOVEAL_FIND)
#undef FOVEAL_FIND
  return loaded;
}

Loaded load_dawn(GetProcAddress get) {
  return load_with([=](const char* name) { return reinterpret_cast<void*>(get(view_of(name))); },
                   dawn);
}

Loaded load_from(const SharedLibrary& library) {
  // Both have wgpuGetProcAddress, but wgpu-native's aborts.
  if (library.find("wgpuGetVersion") == nullptr) return load_dawn(library["wgpuGetProcAddress"]);
  return load_with([&](const char* name) { return library.find(name); }, wgpu_native);
}

SharedLibrary system_library() {
  const SharedLibrary preferred(SharedLibrary::file_name("webgpu_dawn"));
  return preferred.failure() ? SharedLibrary(SharedLibrary::file_name("wgpu_native")) : preferred;
}

Loaded load() {
  // A caller's device only works with the copy of the library that made it.
  const SharedLibrary own = SharedLibrary::of_process();
  if (own.find("wgpuGetVersion") != nullptr || own.find("wgpuGetProcAddress") != nullptr) {
    return load_from(own);
  }
  const std::scoped_lock lock(suggesting);
  std::string path = platform::variable("FOVEAL_WEBGPU_LIBRARY");
  if (path.empty() && suggested().dawn != nullptr) return load_dawn(suggested().dawn);
  if (path.empty()) path = suggested().path;
  const SharedLibrary library = path.empty() ? system_library() : SharedLibrary(path);
  if (!library.failure()) return load_from(library);
  fail(ErrorKind::unsupported,
       "Dawn or wgpu-native could not be loaded ({}); `pip install foveal[webgpu]` brings Dawn, or "
       "FOVEAL_WEBGPU_LIBRARY names either",
       *library.failure());
}

Loaded& loaded() {
  // Never destroyed, since the devices are not.
  static auto* const library = new Loaded(load());
  return *library;
}

}  // namespace

const Api& wgpu() { return loaded().api; }
const Implementation& implementation() { return *loaded().implementation; }

void suggest_library(const std::filesystem::path& path) {
  const std::scoped_lock lock(suggesting);
  suggested() = {.path = platform::text_of(path)};
}

void suggest_dawn(GetProcAddress get) {
  const std::scoped_lock lock(suggesting);
  suggested() = {.dawn = get};
}

}  // namespace foveal::webgpu
