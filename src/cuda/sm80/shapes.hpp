// The tile shapes that the portable kernel is compiled for.
#pragma once

#include <algorithm>
#include <array>

#include "core/portable.hpp"

namespace foveal::cuda::sm80 {

/// The rows of one matrix instruction.
inline constexpr int kFragmentRows = 16;

/// The blocks that every multiprocessor from Ampere on can hold.
inline constexpr int kMostWorkers = 16;

enum class Math {
  /// f16 or bf16 operands, as q has.
  narrow,
  /// f32 operands, each split in two.
  split,
};

/// How rows arrive in shared memory.
enum class Format {
  /// In the type that the products take.
  operand,
  f16,
  bf16,
  /// With at most one scale for a whole head, which is applied to the products' results.
  fp8,
  /// With an f32 scale for each group of channels.
  scaled_fp8,
  q8_0,
  q4_0,
};

/// A flexible shape takes any `d`, formats, layouts, score options and number of warps. A fixed
/// shape is about twice as fast, because the compiler knows them: `d <= dv`, aligned arrays, and
/// one format for K and V.
struct Shape {
  Math math;
  /// The most channels of V. A wider head takes several launches.
  int dv;
  int block_keys;
  int registers;
  /// The share of the tensor cores' rate that its main loop reaches.
  float efficiency;
  /// Zero in a flexible shape.
  int warps = 0;
  /// How many fragments of rows a warp has.
  int fragments = 1;
  /// How many blocks of keys, and of values, shared memory holds.
  int stages = 1;
  Format format = Format::operand;
  /// Whether shared memory holds both halves of f32 queries, which are then split only once.
  bool keeps_split_queries = false;
  /// For a multiprocessor. Once they keep the memory busy, more workers would only split keys
  /// finer.
  int most_workers = kMostWorkers;

  [[nodiscard]] constexpr bool is_fixed() const { return warps != 0; }
  [[nodiscard]] constexpr int element_bytes() const { return math == Math::split ? 4 : 2; }
  /// They cost more registers than two fragments leave, and more code than decoding gains.
  [[nodiscard]] constexpr bool takes_score_options() const { return fragments == 1 && warps != 1; }
  /// Following a list takes registers that the shapes for the smallest heads do not have.
  [[nodiscard]] constexpr bool can_skip_blocks() const {
    return takes_score_options() && block_keys >= 16 && registers > 128;
  }
};

// clang-format off
inline constexpr std::array kShapes{
    //                  dv   keys registers   warps fragments stages
    Shape{Math::narrow, 64,  32,  128, 0.19F},
    Shape{Math::narrow, 128, 32,  168, 0.24F},
    Shape{Math::narrow, 256, 16,  255, 0.20F},
    Shape{Math::split,  32,  16,  128, 0.25F},
    Shape{Math::split,  64,  32,  168, 0.47F},
    Shape{Math::split,  128, 32,  255, 0.50F},
    Shape{Math::split,  256, 16,  255, 0.35F},
    Shape{Math::split,  64,  8,   168, 0.24F},
    // Prompts.
    Shape{Math::narrow, 64,  64,  255, 0.47F, 4, 2},
    Shape{Math::narrow, 128, 64,  255, 0.64F, 4, 2},
    Shape{Math::narrow, 64,  64,  168, 0.39F, 4, 1},
    Shape{Math::narrow, 128, 64,  168, 0.48F, 4, 1},
    Shape{Math::narrow, 256, 32,  255, 0.40F, 4, 1},
    Shape{Math::narrow, 128, 32,  255, 0.42F, 4, 2, 1, Format::fp8},
    Shape{Math::split,  64,  32,  255, 0.68F, 4, 2},
    Shape{Math::split,  64,  32,  255, 0.70F, 4, 2, 1, Format::operand, true},
    // Decoding.
    Shape{Math::narrow, 64,  32,  128, 0.30F, 1, 1, 2, Format::fp8, false, 8},
    Shape{Math::narrow, 128, 32,  255, 0.42F, 1, 1, 2, Format::fp8, false, 4},
    Shape{Math::narrow, 256, 16,  255, 0.22F, 1, 1, 2, Format::fp8},
    Shape{Math::narrow, 128, 32,  255, 0.15F, 1, 1, 2, Format::scaled_fp8},
    Shape{Math::narrow, 128, 32,  168, 0.13F, 1, 1, 1, Format::q8_0},
    Shape{Math::narrow, 128, 32,  168, 0.15F, 1, 1, 1, Format::q4_0},
    Shape{Math::split,  32,  16,  128, 0.35F, 1, 1, 1},
};
// clang-format on

/// Dropout has kernels of its own, so that other calls pay nothing for it. These few shapes cover
/// every head size and dtype, and the usual prompts.
constexpr bool has_dropout_kernel(int shape) {
  constexpr std::array kChosen{1, 2, 4, 5, 7, 10, 11};
  return std::ranges::find(kChosen, shape) != kChosen.end();
}

}  // namespace foveal::cuda::sm80
