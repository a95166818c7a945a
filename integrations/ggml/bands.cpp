#include "bands.hpp"

#include <algorithm>

namespace foveal::ggml {
namespace {

/// A band's bias and lists have at most this many entries each.
constexpr int64_t kMostEntries = 8 << 20;
/// Neighbouring queries pass over the keys together, about this many at a time.
constexpr int64_t kNeighbours = 16;
/// To fetch a key takes about as long as this many heads' products with it.
constexpr int64_t kProductsPerFetch = 4;
/// A pass over so few keys costs less than a further call.
constexpr int64_t kFewKeys = 128;

/// Queries that list their keys fetch them each for itself, but compute no others.
bool pays_to_list(const MaskReader& masks, const Band& band, int64_t group) {
  const Sight sight = masks.sight(band);
  const int64_t alone = sight.shown * (kProductsPerFetch + group);
  const auto beats_a_pass_over = [&](int64_t keys) {
    const int64_t together = keys * (kProductsPerFetch + band.queries * group);
    return keys > kFewKeys && alone + alone / 4 < together;
  };
  // The span bounds the keys of a pass, and needs no reading of the mask.
  return masks.is_same_for_heads() && beats_a_pass_over(sight.span()) &&
         beats_a_pass_over(masks.keys_of_a_pass(band));
}

}  // namespace

std::vector<Band> cut_into_bands(const MaskReader& masks, int64_t group, int64_t planes) {
  const int64_t most =
      std::max<int64_t>(1, kMostEntries / std::max<int64_t>(1, planes * masks.keys_in_use()));
  const int64_t step = std::min(kNeighbours, most);
  std::vector<Band> bands;
  bool is_ranges = true;
  for (int64_t sequence = 0; sequence < masks.sequences(); ++sequence) {
    for (int64_t first = 0; first < masks.queries(); first += step) {
      Band next{sequence, first, std::min(step, masks.queries() - first)};
      next.lists_keys = pays_to_list(masks, next, group);
      is_ranges = is_ranges && !next.lists_keys && !masks.needs_bias(next);
      if (first > 0 && bands.back().lists_keys == next.lists_keys &&
          bands.back().queries + next.queries <= most) {
        bands.back().queries += next.queries;
      } else {
        bands.push_back(next);
      }
    }
  }
  if (is_ranges) bands.clear();
  return bands;
}

}  // namespace foveal::ggml
