#pragma once

#include "errors.hpp"

namespace foveal::python {

/// Has every later child of `os.fork` call `action`. Windows has no such children.
inline void after_fork_in_child(void (*action)()) {
  const nb::object enrol = nb::getattr(nb::module_::import_("os"), "register_at_fork", nb::none());
  if (!enrol.is_none()) enrol(nb::arg("after_in_child") = nb::cpp_function(action));
}

}  // namespace foveal::python
