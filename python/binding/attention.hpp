// A request's results, in arrays of the caller's kind.
#pragma once

#include "options.hpp"

namespace foveal::python {

nb::object call_attention(Request& request);
nb::object call_reference(Request& request);

}  // namespace foveal::python
