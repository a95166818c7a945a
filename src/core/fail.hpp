#pragma once

#include <fmt/format.h>

#include <utility>

#include "foveal/error.hpp"

namespace foveal {

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> message, Args&&... args) {
  throw Error(kind, fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void bad_value(fmt::format_string<Args...> message, Args&&... args) {
  fail(ErrorKind::invalid_value, message, std::forward<Args>(args)...);
}

}  // namespace foveal
