// The tile shapes that the portable kernel is compiled for.
#pragma once

#include <array>

#include "core/portable.hpp"

namespace foveal::cuda::sm80 {

/// The rows of one matrix instruction.
inline constexpr int kFragmentRows = 16;

enum class Math {
  /// f16 or bf16 operands, as q has.
  narrow,
  /// f32 operands, as three TF32 products.
  split,
};

struct Shape {
  Math math;
  /// The most channels of V. A wider head takes several launches.
  int dv;
  int block_keys;
  /// How many fragments of rows a warp has.
  int fragments;
  int registers;
  /// The share of the tensor cores' rate that its main loop reaches.
  float efficiency;

  /// A fixed shape is for long prompts: its team, stages and `d <= dv` are known to the compiler,
  /// and it takes only aligned caches of its own type, without score options.
  [[nodiscard]] constexpr bool is_fixed() const { return fragments > 1; }
  [[nodiscard]] constexpr int element_bytes() const { return math == Math::split ? 4 : 2; }
};

inline constexpr int kFixedWarps = 4;

// clang-format off
inline constexpr std::array kShapes{
    //                  dv   keys fragments registers
    Shape{Math::narrow, 128, 64,  2,        255, 0.60F},
    Shape{Math::narrow, 64,  64,  2,        255, 0.52F},
    Shape{Math::narrow, 64,  32,  1,        128, 0.33F},
    Shape{Math::narrow, 128, 32,  1,        168, 0.40F},
    Shape{Math::narrow, 256, 32,  1,        255, 0.40F},
    Shape{Math::narrow, 256, 16,  1,        255, 0.33F},
    Shape{Math::split,  64,  32,  2,        255, 0.80F},
    Shape{Math::split,  32,  16,  1,        128, 0.45F},
    Shape{Math::split,  64,  32,  1,        168, 0.65F},
    Shape{Math::split,  128, 32,  1,        255, 0.65F},
    Shape{Math::split,  256, 16,  1,        255, 0.50F},
    Shape{Math::split,  64,  8,   1,        168, 0.30F},
};
// clang-format on

}  // namespace foveal::cuda::sm80
