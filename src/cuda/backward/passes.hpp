// The passes around the main kernels, which all backward routes share.
#pragma once

#include "core/arena.hpp"
#include "core/wrapper.hpp"
#include "cuda/backward/kernel.hpp"

namespace foveal::cuda::backward {

/// Gives the kernels one dtype, aligned rows and head sizes in multiples of 8, by way of copies.
std::unique_ptr<Passes> staging_passes(const Problem& p, Arena& arena);

void queue_tile_map(const Job&, const Context&);
/// Finds the rows' terms and the spans' keys, and zeroes the counters.
void queue_row_terms(const Job&, const Context&);
/// Sums the rows again whose `lse` is too coarse.
void queue_coarse_rows(const Job&, const Context&);
/// Zeroes the gradients that no tile reaches, or all of them.
void queue_zeros(const Job&, bool clears_all, const Context&);
void queue_sink_gradient(const Job&, const Context&);

/// For the bias's gradient. It takes every problem.
Kernel bias_kernel(DType dtype);
void queue_partials(const Arguments&, const Context&);

}  // namespace foveal::cuda::backward
