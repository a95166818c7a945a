#pragma once

#include "cpu/isa.hpp"
#include "cpu/schedule.hpp"

namespace foveal::cpu {

/// Runs `kernel` on every task, with up to `threads` workers and the scratch for as many in
/// `memory`. `seconds` estimates the work on one core.
void launch(AttentionKernel kernel, const Problem& p, const Schedule& schedule, int threads,
            double seconds, std::byte* memory, const Context& context);

}  // namespace foveal::cpu
