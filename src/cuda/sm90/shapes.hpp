// The tile shapes that the Hopper kernel is compiled for.
#pragma once

#include <array>

#include "cuda/tma/layout.hpp"

namespace foveal::cuda::sm90 {

/// What a kernel does to the dot products, as bits: only scale them, add a 16-bit bias that TMA
/// brings, or apply any of the options. `dropped` is `general` with dropout.
enum class Scores { plain = 1, biased = 2, general = 4, both = plain | general, dropped = 8 };

/// Which arrays are fp8: none, the cache, or the queries too. A `widened` cache is a copy of the
/// codes in the queries' type, which still has the scales.
enum class Fp8 { none, cache, all, widened };

/// Which blocks of keys a tile takes, as bits: all, those that `BlockLists` names, or those on its
/// side of a shared prefix's end.
enum class Blocks { all = 1, listed = 2, cascaded = 4, either = all | listed };

struct Shape {
  /// The largest head sizes. TMA fills what a smaller head leaves with zeros.
  int d;
  int dv;
  /// Consumer warpgroups, a slab each. The decode route has the shapes with one.
  int slabs;
  int block_keys;
  int key_stages;
  int query_stages;
  /// The share of the tensor cores' 16-bit peak that its main loop reaches.
  float efficiency;
  Scores scores = Scores::plain;
  Fp8 fp8 = Fp8::none;
  Blocks blocks = Blocks::all;

  [[nodiscard]] constexpr bool has_spare_queries() const { return query_stages > 1; }
  /// Over an fp8 cache the warp that draws the tiles also loads them, and has no time for lookups.
  /// Elsewhere jobs from a counter are 3 to 8% faster.
  [[nodiscard]] constexpr bool splits_evenly() const { return slabs == 1 && fp8 != Fp8::none; }
  [[nodiscard]] constexpr bool serves(Scores kind, Blocks taken) const {
    if (taken == Blocks::cascaded) return slabs == 1 && fp8 == Fp8::none && kind == Scores::plain;
    if (kind == Scores::dropped) {
      return slabs > 1 && fp8 == Fp8::none && d == dv && serves(Scores::general, taken);
    }
    return (static_cast<int>(scores) & static_cast<int>(kind)) != 0 &&
           (static_cast<int>(blocks) & static_cast<int>(taken)) != 0;
  }
};

/// `Variant::tile` is an index into this table and is stored in tuning entries, so rows are only
/// added at its end. The efficiencies are from `foveal tune` on an H100.
// clang-format off
inline constexpr std::array kShapes{
    //    d    dv   slabs keys stages
    Shape{64,  64,  3,    128, 4, 3,   0.65F, Scores::plain, Fp8::none, Blocks::either},
    Shape{64,  64,  4,    64,  6, 3,   0.60F, Scores::both, Fp8::none, Blocks::either},
    Shape{64,  64,  4,    64,  3, 2,   0.45F, Scores::biased, Fp8::none, Blocks::either},
    Shape{80,  80,  3,    96,  2, 2,   0.62F},
    Shape{96,  96,  3,    80,  3, 2,   0.70F},
    Shape{128, 128, 3,    64,  4, 2,   0.86F, Scores::both, Fp8::none, Blocks::either},
    Shape{128, 128, 2,    176, 2, 1,   0.83F},
    Shape{128, 128, 3,    64,  2, 2,   0.65F, Scores::biased, Fp8::none, Blocks::either},
    Shape{192, 128, 2,    128, 2, 1,   0.85F, Scores::both, Fp8::none, Blocks::either},
    Shape{192, 192, 2,    96,  2, 1,   0.85F},
    Shape{256, 256, 2,    64,  2, 1,   0.89F, Scores::both, Fp8::none, Blocks::either},
    Shape{256, 256, 2,    48,  2, 2,   0.84F},
    Shape{64,  64,  1,    128, 6, 2,   0.35F, Scores::both},
    Shape{128, 128, 1,    128, 3, 2,   0.50F, Scores::both},
    Shape{256, 256, 1,    64,  3, 1,   0.55F, Scores::both},
    Shape{128, 128, 3,    64,  4, 2,   0.69F, Scores::both, Fp8::cache},
    Shape{128, 128, 3,    128, 3, 2,   1.35F, Scores::plain, Fp8::all},
    Shape{128, 128, 2,    128, 4, 2,   1.00F, Scores::both, Fp8::all},
    Shape{128, 128, 2,    128, 2, 2,   0.82F, Scores::plain, Fp8::none, Blocks::listed},
    Shape{256, 256, 2,    48,  3, 1,   0.60F, Scores::both, Fp8::cache},
    Shape{128, 128, 1,    128, 3, 2,   0.50F, Scores::both, Fp8::cache},
    Shape{256, 256, 1,    64,  3, 1,   0.50F, Scores::both, Fp8::cache},
    Shape{48,  48,  4,    64,  6, 3,   0.51F},
    Shape{160, 160, 2,    80,  2, 2,   0.74F},
    Shape{32,  32,  3,    128, 2, 2,   0.25F, Scores::biased},
    Shape{32,  32,  4,    64,  3, 2,   0.24F, Scores::biased},
    Shape{80,  80,  2,    128, 2, 1,   0.42F, Scores::biased},
    Shape{80,  80,  3,    64,  2, 2,   0.36F, Scores::biased},
    Shape{64,  64,  3,    128, 4, 3,   0.64F, Scores::plain, Fp8::widened},
    Shape{128, 128, 3,    64,  4, 2,   0.85F, Scores::plain, Fp8::widened},
    Shape{256, 256, 2,    64,  2, 1,   0.88F, Scores::plain, Fp8::widened},
};
// clang-format on

}  // namespace foveal::cuda::sm90
