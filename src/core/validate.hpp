#pragma once

#include "core/route.hpp"
#include "foveal/attention.hpp"

namespace foveal {

/// The dtype of the outputs: the contract's, or the reference's f64.
enum class Precision { native, f64 };

/// Checks a call against the contract. Without `call.out` the output is row-major with null data.
Problem validate(const Call& call, Precision precision = Precision::native);

/// Checks the values in index arrays. They must be in host memory.
void check_index_values(const Problem& p);

MergeProblem validate(std::span<const Part> parts, const Part& merged);

}  // namespace foveal
