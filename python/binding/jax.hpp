#pragma once

#include <nanobind/nanobind.h>

namespace foveal::python {

void define_jax(nanobind::module_& module);

}  // namespace foveal::python
