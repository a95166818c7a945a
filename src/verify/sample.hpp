#pragma once

#include "foveal/backward.hpp"
#include "verify/memory.hpp"
#include "verify/random.hpp"

namespace foveal::verify {

/// A case as a call on host arrays. Whatever the call must not depend on is poison or garbage:
/// unused cache slots and pages, padding rows, gaps between rows, unfollowed page table entries.
struct Sample {
  explicit Sample(const Case& c);

  Case spec;
  Memory memory;
  Call call;
  /// Only a sample for the backward pass has them.
  std::optional<Gradients> gradients;
};

/// Fills q, k, v and the arrays that are indexed like them or like the scores.
void fill_values(const Case& c, const Call& call, Random& random);

/// An int32 that is near zero, at an extreme or anywhere.
int garbage_integer(Random& random);

}  // namespace foveal::verify
