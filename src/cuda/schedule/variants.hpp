// A scheduled route's variants: each of its tiles with some splits of the keys.
#pragma once

#include <utility>
#include <vector>

#include "cuda/schedule/schedule.hpp"

namespace foveal::cuda {

/// The tiles that a route has for a problem, by their `Variant::tile`.
using Tiles = std::vector<std::pair<int, TileShape>>;

struct Bid {
  double seconds = kInfinity;
  Variant variant;
};

inline Bid best_variant(const Problem& p, const Tiles& tiles) {
  Bid best;
  for (const auto& [tile, shape] : tiles) {
    const auto [seconds, splits] = estimate(p, shape);
    if (seconds < best.seconds) best = {seconds, {tile, splits}};
  }
  return best;
}

inline std::vector<Variant> all_variants(const Problem& p, const Tiles& tiles) {
  std::vector<Variant> all;
  for (const auto& [tile, shape] : tiles) {
    for (const int splits : split_choices(p, shape)) all.push_back({tile, splits});
  }
  return all;
}

}  // namespace foveal::cuda
