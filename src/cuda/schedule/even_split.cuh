// Split-KV for a ragged batch of short queries, in the manner of stream-K. The keys of all
// sequences are laid end to end and cut into equal shares, one for each group of workers. A group
// has a worker for each key head, so that the heads of a token are read together. Every worker
// finds its own share from the lengths, so no kernel has to run first and nothing can be stale.
//
//     sequences  |----- 0 -----|-- 1 --|------------- 2 -------------|- 3 -|
//     shares     |  group 0  |   group 1    |    group 2   |    group 3   |
#pragma once

#include "cuda/schedule/tiles.cuh"

namespace foveal::cuda {

/// One group's way through its share. All lanes of a warp call it together. With
/// `MayShare`, the schedule's `SharedPrefixes` follow the batch as further sequences.
template <bool MayShare = false>
class EvenSplit {
 public:
  /// The part of a sequence that lies in the share.
  struct Piece {
    KeyRange keys;
    int part;
    Allotment allotment;
    /// The number of the sequence, or from the batch on of a shared prefix.
    int entry;
    bool is_member;
  };

  /// Each lane adds up a run of sequences, and the walk starts with the run that holds the share.
  FOVEAL_DEVICE void start(const Problem& p, const Schedule& schedule, int group) {
    if constexpr (MayShare) entries_ = entry_count(p, schedule);
    const int run = ceil_div(entries(p), kWarpSize);
    int own = 0;
#pragma unroll 1
    for (int index = lane_index() * run; index < min((lane_index() + 1) * run, entries(p));
         ++index) {
      own += Span(p, schedule, index).weight;
    }
    int end = own;
    FOVEAL_UNROLL
    for (int step = 1; step < kWarpSize; step *= 2) {
      const int below = __shfl_up_sync(kWholeWarp, end, step);
      if (lane_index() >= step) end += below;
    }
    const int total = __shfl_sync(kWholeWarp, end, kWarpSize - 1);
    const EvenShares& shares = schedule.even_shares;
    share_ = max(shares.groups.quotient(total + shares.groups.value() - 1), shares.least_units);
    begin_ = group * share_;
    const int runs_before = __popc(__ballot_sync(kWholeWarp, end <= begin_));
    index_ = runs_before * run;
    position_ = __shfl_sync(kWholeWarp, end - own, runs_before);
  }

  /// Moves on to the next sequence that reaches into the share, if there is one.
  FOVEAL_DEVICE bool next(const Problem& p, const Schedule& schedule, Sequence& s, Piece& piece) {
    while (index_ < entries(p) && position_ < begin_ + share_) {
      piece.entry = index_++;
      const Span span(p, schedule, piece.entry);
      s = span.sequence;
      piece.is_member = MayShare && span.shared_keys > 0;
      const int first = position_;
      position_ += span.weight;
      if (s.queries == 0 || first + span.units <= begin_) continue;

      const auto group_at = [&](uint32_t position) { return static_cast<int>(position / share_); };
      const int first_group = group_at(first);
      const auto key_at = [&](int position) {
        const int units = clamp(position - first, 0, span.units);
        return span.first_key + units * schedule.even_shares.unit_keys.value();
      };
      piece.keys = {max(span.keys.lo, key_at(begin_)), min(span.keys.hi, key_at(begin_ + share_))};
      piece.part = group_at(begin_) - first_group;
      // Group and sequence both only rise, so their sum numbers the pieces.
      const int splits = group_at(first + span.units - 1) - first_group + 1;
      const int64_t number = first_group + piece.entry;
      piece.allotment = {planned_queries(p), splits, number * planned_queries(p) * p.heads};
      if (MayShare && piece.entry >= p.batch) {
        const int64_t earlier = schedule.even_shares.groups.value() + p.batch +
                                (number - p.batch) * schedule.prefixes.most_members;
        piece.allotment = {s.queries, splits, earlier * p.heads};
      }
      return true;
    }
    return false;
  }

 private:
  /// A sequence's keys in units, of which even one without keys has one. Its weight also counts
  /// what a tile costs beside its keys.
  struct Span {
    Sequence sequence;
    int shared_keys = 0;
    KeyRange keys;
    int first_key;
    int units;
    int weight;

    FOVEAL_DEVICE Span(const Problem& p, const Schedule& schedule, int entry) {
      const SharedPrefixes& prefixes = schedule.prefixes;
      if (MayShare && entry >= p.batch) {
        sequence = sequence_of(prefixes, prefixes.groups[entry - p.batch]);
      } else {
        if (MayShare && prefixes) shared_keys = prefixes.memberships[entry].keys;
        sequence = sequence_of(p, entry);
      }
      keys = from(shared_keys, Tiling::window(p, sequence));
      first_key = schedule.tiling.first_block_key(keys);
      const EvenShares& shares = schedule.even_shares;
      units = keys.empty() ? 1 : shares.unit_keys.quotient(keys.hi - first_key - 1) + 1;
      weight = sequence.queries == 0 ? 0 : units + shares.tile_units;
    }
  };

  FOVEAL_DEVICE int entries(const Problem& p) const { return MayShare ? entries_ : p.batch; }

  int entries_ = 0;
  // In units, along the line of all sequences.
  int share_ = 1;
  int begin_ = 0;
  /// The next sequence, and where it starts.
  int index_ = 0;
  int position_ = 0;
};

/// The step may be older than the page table. A piece of a group that is no longer intact becomes
/// a piece for each member, over its own pages. All lanes of a warp call it together.
class StaleGroup {
 public:
  FOVEAL_DEVICE bool has_members() const { return members_ > 0; }

  /// `first_partial` is the piece's.
  FOVEAL_DEVICE void open(const PrefixGroup& group, KeyRange keys, int64_t first_partial) {
    next_ = group.first_member;
    members_ = group.members;
    keys_ = keys;
    first_partial_ = first_partial;
  }

  /// Returns the member's keys. One that no longer has a single token needs no part, and has none.
  FOVEAL_DEVICE KeyRange next_member(const Problem& p, const SharedPrefixes& prefixes, Sequence& s,
                                     int64_t& first_partial) {
    s = sequence_of(p, prefixes.members[next_++]);
    --members_;
    const KeyRange keys{keys_.lo, min(keys_.hi, shareable_keys(p, s))};
    first_partial = first_partial_;
    first_partial_ += p.heads;
    s.queries = 1;
    s.first_query = min(s.first_query, p.q.token_count - 1);
    return keys;
  }

 private:
  int next_ = 0;
  int members_ = 0;
  KeyRange keys_;
  int64_t first_partial_ = 0;
};

}  // namespace foveal::cuda
