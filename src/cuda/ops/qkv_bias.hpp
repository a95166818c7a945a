// `qkv_bias` for routes whose kernels do not know it. One pass before them adds the queries' part,
// and one after them accounts for the keys' and the values' parts. Neither reads K or V.
#pragma once

#include "core/wrapper.hpp"

namespace foveal::cuda {

/// A softcap needs the keys' part before it is applied. The inner problem then has that part in
/// `qkv_bias.key_dots`, and the kernels have to serve `Feature::capped_key_bias`.
std::unique_ptr<Passes> bias_passes(const Problem& p, Arena& arena);
inline constexpr Wrapper kBiasPasses{{Feature::qkv_bias}, bias_passes};

}  // namespace foveal::cuda
