#pragma once

#include <nanobind/nanobind.h>

namespace foveal::python {

/// Defines `quantize`, `dequantize` and `append`.
void define_cache_functions(nanobind::module_& module);

}  // namespace foveal::python
