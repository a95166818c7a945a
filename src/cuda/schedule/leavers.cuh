// Under a stale step a member may no longer begin with its group's keys. Each worker checks some of
// the members against the page table, and after its jobs reads the prefixes of those that have left
// from their own pages.
#pragma once

#include "cuda/schedule/tiles.cuh"

namespace foveal::cuda {

/// One worker's leavers. All lanes of a warp call it together.
class Leavers {
 public:
  struct Head {
    int sequence;
    int kv_head;
  };

  FOVEAL_DEVICE void check(const Problem& p, const Schedule& schedule, int worker) {
    if (has_checked_) return;
    has_checked_ = true;
    const SharedPrefixes& prefixes = schedule.prefixes;
    for (int n = 0, index = worker; index < p.batch; ++n, index += schedule.workers) {
      const Membership membership = prefixes.memberships[index];
      const Sequence s = sequence_of(p, index);
      const bool takes_part =
          membership.keys > 0 && s.queries == 1 && allotment_of(p, schedule, index).queries == 1;
      const bool has_left = takes_part && !still_shares(p, prefixes, s, membership);
      if (lane_index() == 0) prefixes.has_left[index] = has_left;
      if (has_left) found_ |= 1U << n;
    }
  }

  /// Moves on to the next key head of a leaver, if there is one.
  FOVEAL_DEVICE bool next(const Schedule& schedule, int worker, Head& head) {
    if (found_ == 0) return false;
    head = {worker + (__ffs(static_cast<int>(found_)) - 1) * schedule.workers, kv_head_};
    kv_head_ = schedule.tiling.kv_heads.remainder(kv_head_ + 1);
    if (kv_head_ == 0) found_ &= found_ - 1;
    return true;
  }

 private:
  bool has_checked_ = false;
  /// Bit n is set if the nth sequence that this worker checked has left.
  uint32_t found_ = 0;
  int kv_head_ = 0;
};

}  // namespace foveal::cuda
