// Libraries that are loaded at run time, so that a machine without them can still use the rest.
#pragma once

#include <optional>
#include <string>
#include <string_view>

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

  /// `file` is UTF-8. A library that cannot be loaded has no symbols, and `failure` says why.
  explicit SharedLibrary(const std::string& file);

  /// The program and the libraries that it is linked with.
  static SharedLibrary of_process() { return {}; }

  /// Whether the process has a library of that name already.
  static bool is_loaded(const std::string& file);

  /// What this system calls the library `name`, as in libname.so.
  static std::string file_name(std::string_view name);

  [[nodiscard]] const std::optional<std::string>& failure() const { return failure_; }

  /// Null if there is no such symbol.
  [[nodiscard]] void* find(const char* name) const;

  /// Throws if there is no such symbol, in words that serve as a route's refusal.
  Symbol operator[](const char* name) const;

 private:
  SharedLibrary() = default;

  std::string file_;
  /// Null for the process.
  void* handle_ = nullptr;
  std::optional<std::string> failure_;
};

}  // namespace foveal::platform
