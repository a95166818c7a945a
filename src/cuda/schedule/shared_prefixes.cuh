// The device's view of shared prefixes.
#pragma once

#include "cuda/ptx/ptx.cuh"
#include "cuda/schedule/schedule.hpp"

namespace foveal::cuda {

/// A group as a sequence, whose queries all stand behind its keys.
FOVEAL_DEVICE Sequence sequence_of(const SharedPrefixes& prefixes, const PrefixGroup& group) {
  return {.index = prefixes.members[group.first_member],
          .queries = group.members,
          .keys = group.keys,
          .q_start = group.keys};
}

/// The keys that a sequence could share: those that its only query sees.
FOVEAL_DEVICE int shareable_keys(const Problem& p, const Sequence& s) {
  return s.queries == 1 ? window_of(p, s, 0).hi : 0;
}

/// The first key of a range for which two sequences have different pages, else its end. A warp
/// calls it.
template <int LoadsInFlight = 16>
FOVEAL_DEVICE int first_unshared_key(const Problem& p, int one, int other, KeyRange keys) {
  const int pages = ceil_div(keys.hi, p.k.token_count);
#pragma unroll 1
  for (int first = keys.lo / p.k.token_count; first < pages; first += LoadsInFlight * kWarpSize) {
    int unequal = pages;
    FOVEAL_UNROLL
    for (int n = LoadsInFlight - 1; n >= 0; --n) {
      const int page = min(first + n * kWarpSize + lane_index(), pages - 1);
      if (p.page_table.integer(one, page) != p.page_table.integer(other, page)) unequal = page;
    }
    unequal = __reduce_min_sync(kWholeWarp, unequal);
    if (unequal < pages) return unequal * p.k.token_count;
  }
  return keys.hi;
}

/// Whether a member still begins with its group's keys. A warp calls it.
FOVEAL_DEVICE bool still_shares(const Problem& p, const SharedPrefixes& prefixes, const Sequence& s,
                                const Membership& membership) {
  const int leader = prefixes.members[prefixes.groups[membership.group].first_member];
  return shareable_keys(p, s) >= membership.keys &&
         first_unshared_key(p, s.index, leader, {0, membership.keys}) == membership.keys;
}

/// Whether all of a group's members, at most `kMostEvenMembers`, still have some of its keys. A
/// warp calls it.
template <int LoadsInFlight>
FOVEAL_DEVICE bool is_intact(const Problem& p, const SharedPrefixes& prefixes,
                             const PrefixGroup& group, KeyRange keys) {
  const int own = prefixes.members[group.first_member + min(lane_index(), group.members - 1)];
  const int leader = uniform(own);
  bool holds = shareable_keys(p, sequence_of(p, own)) >= keys.hi;
#pragma unroll 1
  for (int place = 1; place < group.members; ++place) {
    const int other = __shfl_sync(kWholeWarp, own, place);
    holds &= first_unshared_key<LoadsInFlight>(p, other, leader, keys) == keys.hi;
  }
  return __all_sync(kWholeWarp, holds);
}

}  // namespace foveal::cuda
