#pragma once

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>

#include "errors.hpp"

namespace foveal::python {

/// Raises what `action` cannot do to a file as an `OSError`.
template <class Action>
void with_os_errors(const Action& action) {
  try {
    action();
  } catch (const std::filesystem::filesystem_error& error) {
    const nb::tuple reason = error.path1().empty()
                                 ? nb::make_tuple(error.what())
                                 : nb::make_tuple(error.code().value(), error.code().message(),
                                                  nb::str(nb::cast(error.path1())));
    PyErr_SetObject(PyExc_OSError, reason.ptr());
    throw nb::python_error();
  }
}

}  // namespace foveal::python
