// The pass that joins partial results, and what else it serves.
#pragma once

#include "core/backend.hpp"
#include "webgpu/pass.hpp"

namespace foveal::webgpu {

Launch merge_launch(const Problem& p, const Box& box, const Partials& partials);

/// Gives the rows after the last packed sequence 0 and an `lse` of -inf.
void clear_padding(const Problem& p);

void merge(const MergeProblem& merging);

}  // namespace foveal::webgpu
