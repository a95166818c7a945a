// The backward pass in the conformance suite and `foveal doctor`.
#pragma once

#include "verify/trial.hpp"

namespace foveal::verify {

/// The case with gradients, and with `out` and `lse` from the CPU. It loses the options that have
/// no backward pass, and shrinks until the reference can afford all of its rows. It gets a gradient
/// of `lse` if the case has `lse`, and three seeds of four ask for those of the bias and the sinks.
Sample backward_sample(Case c);

Examiner backward_examiner();

}  // namespace foveal::verify
