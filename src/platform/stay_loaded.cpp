// Keeps the library that this is linked into from being unloaded. Linux has a linker option for it.
#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace {

const char kAnchor = 0;

bool stay_loaded() {
#ifdef _WIN32
  HMODULE self = nullptr;
  return GetModuleHandleExA(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                            &kAnchor, &self) != 0;
#else
  Dl_info self{};
  return dladdr(&kAnchor, &self) != 0 &&
         dlopen(self.dli_fname, RTLD_LAZY | RTLD_LOCAL | RTLD_NOLOAD | RTLD_NODELETE) != nullptr;
#endif
}

[[maybe_unused]] const bool kStaysLoaded = stay_loaded();

}  // namespace
