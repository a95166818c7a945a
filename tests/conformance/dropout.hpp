#pragma once

#include "conformance/suite.hpp"

namespace foveal::verify {

/// For the routes of both passes: dropout with each option, tile edge and packing of heads.
Cases dropout_cases();

}  // namespace foveal::verify
