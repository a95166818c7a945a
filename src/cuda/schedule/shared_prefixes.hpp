// Shared prefixes (cascade attention). Decoding sequences whose page tables begin alike form a
// group. The scheduler treats a group as one more sequence, whose queries are its members' tokens
// and whose keys are the prefix, so those keys are read once for a whole tile of rows:
//
//     keys      0 ............... prefix ......... length
//     group     | all members' rows  |
//     member 0                       | own rows |
//     member 1                       | own rows      |
//
// Both are partial results, which `combine.cu` joins.
#pragma once

#include "core/problem.hpp"

namespace foveal::cuda {

/// The kernel that finds the groups has a thread for each sequence.
inline constexpr int kMostSharingSequences = 1024;
/// In an even split, a lane checks each member of a group.
inline constexpr int kMostEvenMembers = 32;

struct PrefixGroup {
  /// Where it starts in `SharedPrefixes::members`. Its first member lends it its page table.
  int first_member = 0;
  int members = 0;
  /// Whole blocks of keys.
  int keys = 0;
};

struct Membership {
  /// The length of the sequence's shared prefix, or 0 if it is in no group.
  int keys = 0;
  int group = 0;
  /// Which of the group's queries it is.
  int place = 0;
};

struct SharedPrefixes {
  int* group_count = nullptr;
  PrefixGroup* groups = nullptr;
  /// The sequences, group by group.
  int* members = nullptr;
  Membership* memberships = nullptr;  ///< By sequence.
  /// The arrays above belong to a `Step`, and may be older than the page table. So each call checks
  /// the members, and notes here, by sequence, which no longer have their group's prefix.
  /// Null where the attention kernel makes up for them within the group's own parts.
  bool* has_left = nullptr;
  /// More sequences with one prefix make several groups.
  int most_members = kMostSharingSequences;

  FOVEAL_SHARED explicit operator bool() const { return memberships != nullptr; }

  [[nodiscard]] FOVEAL_SHARED static int most_groups(const Problem& p) { return p.batch / 2; }
};

}  // namespace foveal::cuda
