#pragma once

#include "arrays.hpp"

namespace foveal::python {

/// Views a `foveal.BlockMask`.
BlockMask to_block_mask(Arrays& arrays, nb::handle value);

void define_block_mask(nb::module_& module);

}  // namespace foveal::python
