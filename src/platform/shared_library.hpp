// Libraries that are loaded at run time, so that a machine without them can still use the rest.
#pragma once

#include <dlfcn.h>

#include <optional>
#include <string>

#include "core/fail.hpp"

namespace foveal::platform {

/// A library that stays loaded.
class SharedLibrary {
 public:
  /// Converts to the function pointer that it initializes.
  struct Symbol {
    void* address;

    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  /// A library that cannot be loaded has no symbols, and `failure` says why.
  explicit SharedLibrary(const std::string& file)
      : handle_(dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) failure_ = dlerror();
  }

  /// The program and the libraries that it is linked with.
  static SharedLibrary of_process() { return {}; }

  [[nodiscard]] const std::optional<std::string>& failure() const { return failure_; }

  /// Null if there is no such symbol.
  [[nodiscard]] void* find(const char* name) const {
    return failure_ ? nullptr : dlsym(handle_, name);
  }

  /// Throws if there is no such symbol, in words that serve as a route's refusal.
  Symbol operator[](const char* name) const {
    if (failure_) fail(ErrorKind::unsupported, "it cannot load {}", *failure_);
    void* address = find(name);
    if (address == nullptr) fail(ErrorKind::unsupported, "it cannot use {}", dlerror());
    return {address};
  }

 private:
  SharedLibrary() = default;

  void* handle_ = RTLD_DEFAULT;
  std::optional<std::string> failure_;
};

}  // namespace foveal::platform
