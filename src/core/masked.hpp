// A bias of -inf hides a key exactly as the mask does.
#pragma once

#include "core/sequence.hpp"

namespace foveal {

/// A tree mask says nothing of the keys before the first query's position, or after the last's.
FOVEAL_SHARED bool is_off_branch(const Problem& p, const Sequence& s, int query, int key) {
  const int64_t draft = key - s.q_start;
  return draft >= 0 && draft < s.queries && !p.tree_mask.flag(s.index, query, draft);
}

/// Whether a mask, or a bias of -inf, hides a key that is within the query's `visible_keys`.
FOVEAL_SHARED bool is_masked(const Problem& p, int sequence, int head, int query, int key) {
  return (p.mask && !p.mask.flag(sequence, head, query, key)) ||
         (p.block_mask && !p.block_mask.shows(sequence, head, query, key)) ||
         (p.tree_mask && is_off_branch(p, sequence_of(p, sequence), query, key)) ||
         (p.bias && p.bias.number(sequence, head, query, key) == -kInfinity);
}

/// `score + bias`, where a bias of -inf also hides a score of NaN or +inf.
FOVEAL_SHARED float biased(float score, float bias) {
  return bias == -kInfinity ? bias : score + bias;
}

}  // namespace foveal
