// What the back end does beside attention. Each call queues its kernels and does not wait.
#pragma once

#include "core/backend.hpp"

namespace foveal::cuda {

void merge(const MergeProblem& p, const Context& context);
void convert(const ConvertProblem& p, const Context& context);
void append(const AppendProblem& p, const Context& context);
void move(const MoveProblem& p, const Context& context);
void sum(const SumProblem& p, const Context& context);
void make_block_mask(const BlockMaskProblem& p, const Context& context);

}  // namespace foveal::cuda
