#pragma once

#include <nanobind/nanobind.h>

namespace foveal::python {

void define_trace(nanobind::module_& module);

}  // namespace foveal::python
