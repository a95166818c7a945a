#pragma once

#include <vector>

#include "core/sequence.hpp"

namespace foveal {

class InterruptCheck;

/// From here on an f32 has no fraction left: the score rounds away, as it does in the kernels.
inline constexpr double kSwampingBias = 0x1p24;

struct ExactRow {
  std::vector<double> out;
  double lse = -std::numeric_limits<double>::infinity();

  // How much rounding can move the row.
  double squared_weights = 0;
  /// The weighted mean of the keys' scores' magnitudes. A sink's weight does not dilute it: beside
  /// a large sink the whole row is proportional to the exponentials of those scores.
  double score_size = 0;
  /// The root mean square of the values, weighted by the squared weights.
  double value_size = 1;
  /// What a scaled dot product of this query and such keys comes to where no terms cancel or align.
  double product_size = 1;
};

/// Whether `value_size` and `product_size` are measured, which takes time, or left at 1.
enum class Sizes { unit, measured };

/// The keys that a row sees. One that `indices` lists twice comes twice.
std::vector<int> keys_seen(const Problem& p, const Sequence& s, int query, int head);

/// One row of the contract, in float64.
ExactRow attend_exactly(const Problem& p, const Sequence& s, int query, int head,
                        InterruptCheck* interrupt = nullptr, Sizes sizes = Sizes::unit);

}  // namespace foveal
