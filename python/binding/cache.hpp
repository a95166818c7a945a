#pragma once

#include <nanobind/nanobind.h>

namespace foveal::python {

/// A result of attention as nvfp4, with a fitted global scale unless it is seen to need none.
nanobind::object quantize_output(nanobind::handle plain, nanobind::handle swizzle,
                                 bool batch_invariant);

/// Defines `quantize`, `dequantize`, `append`, `copy_pages` and `move_tokens`.
void define_cache_functions(nanobind::module_& module);

}  // namespace foveal::python
