#pragma once

#include "core/backend.hpp"
#include "core/sequence.hpp"
#include "foveal/attention.hpp"

namespace foveal {

/// The dtype of the output, and the one that caches and options may have beside f32.
constexpr DType float_dtype(DType q) { return q == DType::fp8 ? DType::bf16 : q; }

/// The dtype of the outputs: the contract's, or the reference's f64.
enum class Precision { native, f64 };

/// Checks a call against the contract. Without `call.out` the output is row-major with null data.
Problem validate(const Call& call, Precision precision = Precision::native);

/// The same in two steps: all but the outputs and the values in index arrays, and then those.
Problem validate_inputs(const Call& call);
void finish_validation(const Call& call, Problem& p, Precision precision = Precision::native);

/// The outputs' part of that, for a problem whose shapes are read.
void read_outputs(const Call& call, Precision precision, Problem& p);
Tensor output_layout(const Call& call, const Problem& p);
/// Row-major rows for the problem's output, with null data.
Rows plain_output(const Problem& p, DType dtype);

/// Checks the values in index arrays. They must be in host memory.
void check_index_values(const Problem& p);
void check_index_values(const AppendProblem& p);
void check_index_values(const MoveProblem& p);
void check_index_values(const BlockMaskProblem& p);
/// Throws if a kernel on the device has reported a fault that no call has raised yet.
void raise_reported_fault(const Backend& backend, Device device);

MergeProblem validate(std::span<const Part> parts, const Part& merged);

}  // namespace foveal
