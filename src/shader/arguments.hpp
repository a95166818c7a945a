// A problem as the arguments of the attention kernel, and of the search for its faults.
#pragma once

#include "shader/launch.hpp"

namespace foveal::shader {

constexpr uint32_t bit_of(kernels::Option option) { return 1U << static_cast<uint32_t>(option); }

/// The format in which the kernels can read these rows eight channels at a time, else `any`.
kernels::Format reading_of(const Rows& rows, int heads, int channels);

/// All but the grid and the workspace.
kernels::Attention arguments_of(const Problem& p, Launcher& launcher);

/// Queues the search for faults in the call's index arrays, if it has any.
void search_faults(const Backend& backend, const Problem& p, const Context& context);

}  // namespace foveal::shader
