// The parts of the gradients that no region writes by itself.
#pragma once

#include "cpu/backward/job.hpp"

namespace foveal::cpu::backward {

/// Before the regions: zeros for the bias's sums, and for the tokens that are in no sequence.
void begin_outputs(const Job& job);

/// After them: the gradients of the bias and the sinks.
void finish_outputs(const Job& job);

}  // namespace foveal::cpu::backward
