// From a warp's place in the grid to its tiles.
#pragma once

#include "cuda/schedule/even_split.cuh"
#include "cuda/schedule/tiles.cuh"
#include "cuda/sm90/stream/arguments.hpp"

namespace foveal::cuda::sm90::stream {

/// What a warp does in each tile. All counts of parts are powers of two.
struct Role {
  int warp;
  int team;
  int channel_part;
  int key_part;

  FOVEAL_DEVICE explicit Role(const Teams& teams) {
    warp = warp_index();
    team = warp >> (__ffs(teams.warps_each()) - 1);
    channel_part = warp & (teams.channel_parts - 1);
    key_part = warp >> (__ffs(teams.channel_parts) - 1) & (teams.key_parts - 1);
  }
};

/// Up to 16 rows of one key head against some keys, or against some entries of `indices`.
struct Job {
  Sequence sequence;
  int kv_head;
  int first_row;
  KeyRange keys;
  /// Where the sequence starts among this split's partial rows, or -1 if it is not split.
  int64_t first_partial;
  /// As in `Tile`.
  int first_member;

  FOVEAL_DEVICE int row_count(const Arguments& args) const {
    return min(sequence.queries * args.rows_per_query.value() - first_row, kRows);
  }
  FOVEAL_DEVICE Row row(const Arguments& args, int index) const {
    const int query = args.rows_per_query.quotient(first_row + index);
    const int head = first_row + index - query * args.rows_per_query.value();
    return {min(query, sequence.queries - 1), kv_head * args.group + min(head, args.group - 1),
            query < sequence.queries && head < args.group};
  }
};

/// Every warp of a team walks by itself, and all come to the same jobs. Adjacent workers take the
/// row tiles and key heads of the same keys: a share of an `EvenSplit`, or one of a sequence's
/// equal splits. The blocks of a cluster take the splits of one tile.
template <bool MayShare>
class Walk {
 public:
  FOVEAL_DEVICE Walk(const Arguments& args, const Role& role) : args_(args) {
    const Schedule& schedule = args.schedule;
    const int block = static_cast<int>(blockIdx.x);
    const int worker = (block >> args.cluster_bits) * args.teams.per_block + role.team;
    const int head = args.row_tiles.quotient(worker);
    row_tile_ = args.row_tiles.remainder(worker);
    kv_head_ = schedule.tiling.kv_heads.remainder(head);
    share_ = worker < schedule.workers ? schedule.tiling.kv_heads.quotient(head) : -1;
    share_ = share_ * args.cluster() + (block & (args.cluster() - 1));
    if (schedule.even_shares.is_used && share_ >= 0) even_.start(args.problem, schedule, share_);
  }

  /// Moves `job` on, if there is a next one. `may_write` says that the previous kernel has ended.
  FOVEAL_DEVICE bool next(Job& job, bool may_write) {
    const Problem& p = args_.problem;
    if (MayShare && stale_.has_members()) {
      next_member(job);
      return true;
    }
    // Only a sequence that has outgrown its allotment has rows for another lap. It is not split.
    Piece piece{};
    job.first_row += args_.row_tiles.value() * kRows;
    while (job.first_row >= rows_) {
      if (!next_piece(job.sequence, piece)) return false;
      if (args_.schedule.even_shares.is_used && piece.part == 0 && may_write && lane_index() == 0)
        args_.schedule.metadata.allotments[piece.entry] = piece.allotment;
      const bool has_outgrown = job.sequence.queries > piece.allotment.queries;
      if (has_outgrown) piece = {.part = piece.part};
      rows_ =
          has_outgrown && piece.part > 0 ? 0 : job.sequence.queries * args_.rows_per_query.value();
      job.first_row = row_tile_ * kRows;
    }

    const Sequence& s = job.sequence;
    const bool is_group = MayShare && piece.entry >= p.batch;
    job.kv_head = kv_head_;
    job.first_member = -1;
    job.first_partial = -1;
    job.keys = p.indices ? KeyRange{0, p.index_count}
                         : KeyRange{window_of(p, s, job.row(args_, 0).query).lo,
                                    window_of(p, s, job.row(args_, kRows - 1).query).hi};
    if (piece.allotment.splits == 1 && !is_group && !piece.is_member) return true;
    job.first_partial = piece.allotment.first_partial + int64_t{piece.part} * s.queries * p.heads;
    job.keys = args_.schedule.even_shares.is_used ? piece.keys
                                                  : share_of(p, args_.schedule.tiling, job.keys,
                                                             piece.part, piece.allotment.splits);
    if (is_group) open_group(job, args_.schedule.prefixes.groups[piece.entry - p.batch], may_write);
    return true;
  }

 private:
  using Piece = typename EvenSplit<MayShare>::Piece;

  /// The early walk only fills caches, and needs no check.
  FOVEAL_DEVICE void open_group(Job& job, const PrefixGroup& group, bool checks) {
    constexpr int kLeastLargePage = 8;
    const Problem& p = args_.problem;
    const SharedPrefixes& prefixes = args_.schedule.prefixes;
    job.first_member = group.first_member;
    if (!checks || (p.k.token_count < kLeastLargePage ? is_intact<16>(p, prefixes, group, job.keys)
                                                      : is_intact<2>(p, prefixes, group, job.keys)))
        [[likely]]
      return;
    stale_.open(group, job.keys, job.first_partial);
    job.first_member = -1;
    rows_ = 0;
    next_member(job);
  }

  FOVEAL_DEVICE void next_member(Job& job) {
    job.keys =
        stale_.next_member(args_.problem, args_.schedule.prefixes, job.sequence, job.first_partial);
  }

  FOVEAL_DEVICE bool next_piece(Sequence& s, Piece& piece) {
    const Problem& p = args_.problem;
    if (share_ < 0) return false;
    if (args_.schedule.even_shares.is_used) return even_.next(p, args_.schedule, s, piece);
    s = sequence_of(p, args_.splits.quotient(share_));
    piece.part = args_.splits.remainder(share_);
    piece.allotment = allotment_of(p, args_.schedule, s.index);
    share_ = -1;
    return true;
  }

  const Arguments& args_;
  int row_tile_;
  int kv_head_;
  /// -1 once there is nothing to do.
  int share_;
  /// Those of the open sequence.
  int rows_ = 0;
  EvenSplit<MayShare> even_;
  StaleGroup stale_;
};

}  // namespace foveal::cuda::sm90::stream
