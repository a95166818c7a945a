#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

namespace foveal::python {

namespace nb = nanobind;

/// Raises `type` with a message made by Python's `str.format`.
template <class... Args>
[[noreturn]] void refuse(PyObject* type, const char* message, const Args&... args) {
  // Without its header a type passes for a bound class, and the message becomes "std::bad_cast".
  static_assert(!(nb::detail::is_base_caster_v<nb::detail::make_caster<Args>> || ...));
  PyErr_SetObject(type, nb::str(message).format(args...).ptr());
  throw nb::python_error();
}

[[noreturn]] inline void wrong_type(std::string_view name, nb::handle given, const char* expected) {
  refuse(PyExc_TypeError, "{} has type {}, expected {}", name, nb::inst_name(given), expected);
}

}  // namespace foveal::python
