// Which keys a query sees, 32 at a time.
#pragma once

#include "cuda/backward/job.hpp"
#include "cuda/ptx/ptx.cuh"

namespace foveal::cuda::backward {

/// The bits of a range of keys in the word that starts at `first_key`.
FOVEAL_DEVICE uint32_t range_bits(KeyRange keys, int first_key) {
  const auto below = [&](int key) { return __funnelshift_lc(~0U, 0, max(key - first_key, 0)); };
  return below(keys.hi) & ~below(keys.lo);
}

/// What the mask or block mask shows a query of `count` keys, from 1 to 32, the first in the lowest
/// bit. Higher bits may be either.
FOVEAL_DEVICE uint32_t mask_bits(const Problem& p, int sequence, int head, int query, int first_key,
                                 int count) {
  if (p.block_mask) return p.block_mask.shown_from(sequence, head, query, first_key);
  if (!p.mask) return ~0U;
  const std::byte* flags = p.mask.at(sequence, head, query, first_key);
  uint32_t shown = 0;
  int key = 0;
  if (p.mask.strides[3] == 1 && reinterpret_cast<uintptr_t>(flags) % sizeof(uint4) == 0) {
    for (; key + 16 <= count; key += 16) {
      const uint4 run = __ldg(reinterpret_cast<const uint4*>(flags + key));
      shown |= (bits_of(run.x) | bits_of(run.y) << 4 | bits_of(run.z) << 8 | bits_of(run.w) << 12)
               << key;
    }
  }
#pragma unroll 4
  for (; key < count; ++key) {
    if (load<uint8_t>(flags + key * p.mask.strides[3]) != 0) shown |= 1U << key;
  }
  return shown;
}

/// The same within the query's window and `key_ranges`, for any query and any keys.
FOVEAL_DEVICE uint32_t shown_bits(const Problem& p, const Sequence& s, int head, int query,
                                  int first_key, int count) {
  if (query >= s.queries) return 0;
  const uint32_t in_range = range_bits(visible_keys(p, s, query), first_key);
  if (in_range == 0) return 0;
  return in_range & mask_bits(p, s.index, head, query, first_key, min(count, s.keys - first_key));
}

}  // namespace foveal::cuda::backward
