// Narrow numbers as f32, by their bits. Each table is filled at its first use.
#pragma once

#include <array>

namespace foveal::cpu {

const std::array<float, 1 << 16>& f16_values();

/// The two e2m1 numbers of a byte, the low half's first.
const std::array<std::array<float, 2>, 1 << 8>& fp4_pairs();

}  // namespace foveal::cpu
