// A bias of -inf hides a key exactly as the mask does.
#pragma once

#include "core/problem.hpp"

namespace foveal {

/// Whether a mask, or a bias of -inf, hides a key that is within the query's `visible_keys`.
FOVEAL_SHARED bool is_masked(const Problem& p, int sequence, int head, int query, int key) {
  return (p.mask && !p.mask.flag(sequence, head, query, key)) ||
         (p.block_mask && !p.block_mask.shows(sequence, head, query, key)) ||
         (p.bias && p.bias.number(sequence, head, query, key) == -kInfinity);
}

/// `score + bias`, where a bias of -inf also hides a score of NaN or +inf.
FOVEAL_SHARED float biased(float score, float bias) {
  return bias == -kInfinity ? bias : score + bias;
}

}  // namespace foveal
