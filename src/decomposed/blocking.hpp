// How a call is cut to fit the score budget.
#pragma once

#include "core/route.hpp"
#include "decomposed/row_block.hpp"

namespace foveal::decomposed {

/// Key ranges are widened to multiples of this, which the libraries' fast kernels want.
inline constexpr int kKeyMultiple = 32;

/// A variant of the route. It holds all that the settings decide, so that a call whose workspace is
/// sized is safe from a change of them.
struct Blocking {
  /// The most queries and query heads that have scores at once.
  int queries = 1;
  int heads = 1;
  bool f16_scores = false;

  static Blocking of(Variant variant) {
    return {variant.tile / 2, variant.splits, variant.tile % 2 == 1};
  }
  [[nodiscard]] Variant variant() const { return {2 * queries + (f16_scores ? 1 : 0), heads}; }
};

/// The keys that causality and the window leave to `count` queries from `first` on.
KeyRange keys_of_block(const Problem& p, int first, int count);

/// The longest row of scores, padding included, that any block of `queries` has.
int widest_row(const Problem& p, int queries);

/// Whether the matrices of a row block are sequences and not key heads: whichever the call has more
/// of.
inline bool batches_sequences(const Problem& p) { return p.batch > p.kv_heads; }

}  // namespace foveal::decomposed
