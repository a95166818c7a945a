// The tiles of the routes on subgroup matrices.
#pragma once

#include "webgpu/families.hpp"

namespace foveal::webgpu {

Refusal lacks_matrices(const Facts& facts);
std::vector<Tiling> matrix_tilings(const Problem& p, const Facts& facts);
/// For the passes over materialized scores.
std::vector<Tiling> matrix_pass_tilings(const Problem& p, const Facts& facts);

}  // namespace foveal::webgpu
