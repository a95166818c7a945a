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

/// How many of their first `keys` keys two sequences have in the same pages. A warp calls it.
FOVEAL_DEVICE int common_keys(const Problem& p, int one, int other, int keys) {
  constexpr int kLoadsInFlight = 16;
  const int pages = ceil_div(keys, p.k.token_count);
  for (int first = 0; first < pages; first += kLoadsInFlight * kWarpSize) {
    int unequal = pages;
    FOVEAL_UNROLL
    for (int n = kLoadsInFlight - 1; n >= 0; --n) {
      const int page = min(first + n * kWarpSize + lane_index(), pages - 1);
      if (p.page_table.integer(one, page) != p.page_table.integer(other, page)) unequal = page;
    }
    unequal = __reduce_min_sync(kWholeWarp, unequal);
    if (unequal < pages) return unequal * p.k.token_count;
  }
  return keys;
}

/// Whether a member still begins with its group's keys. A warp calls it.
FOVEAL_DEVICE bool still_shares(const Problem& p, const SharedPrefixes& prefixes, const Sequence& s,
                                const Membership& membership) {
  const int leader = prefixes.members[prefixes.groups[membership.group].first_member];
  return shareable_keys(p, s) >= membership.keys &&
         common_keys(p, s.index, leader, membership.keys) == membership.keys;
}

/// Whether all of a group's members, at most 32, still have some of its keys. A warp calls it.
FOVEAL_DEVICE bool is_intact(const Problem& p, const SharedPrefixes& prefixes,
                             const PrefixGroup& group, KeyRange keys) {
  const int own = prefixes.members[group.first_member + min(lane_index(), group.members - 1)];
  const int leader = uniform(own);
  bool holds = shareable_keys(p, sequence_of(p, own)) >= keys.hi;
  const int first_page = keys.lo / p.k.token_count + lane_index();
  const int last_page = (keys.hi - 1) / p.k.token_count;
#pragma unroll 1
  for (int place = 1; place < group.members; ++place) {
    const int other = __shfl_sync(kWholeWarp, own, place);
#pragma unroll 4
    for (int page = first_page; page <= last_page; page += kWarpSize)
      holds &= p.page_table.integer(other, page) == p.page_table.integer(leader, page);
  }
  return __all_sync(kWholeWarp, holds);
}

}  // namespace foveal::cuda
