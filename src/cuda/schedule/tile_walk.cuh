// The persistent grid's loop: from a job's number to its tiles.
#pragma once

#include "cuda/schedule/block_list.cuh"
#include "cuda/schedule/even_split.cuh"
#include "cuda/schedule/leavers.cuh"
#include "cuda/schedule/tiles.cuh"

namespace foveal::cuda {

/// What a kernel's walk is compiled for, beside dealing out jobs. It matches its `TileShape`.
enum class Walk { plain, skips_blocks, splits_evenly, shares_prefixes, shares_evenly };

/// Walks the tiles of one thread block. All lanes of one warp call it together.
template <Walk Kind = Walk::plain>
class TileWalk {
 public:
  /// A worker is a block, a part of one or a cluster. With `in_turn` it never draws from the
  /// counter, so that several warps can walk the same tiles.
  FOVEAL_DEVICE TileWalk(const Problem& p, const Schedule& schedule,
                         int worker = static_cast<int>(blockIdx.x), bool in_turn = false)
      : p_(p),
        schedule_(schedule),
        worker_(worker),
        in_turn_(in_turn || schedule.counter == nullptr),
        totals_{schedule.jobs, 0} {
    // Equal sequences let the first tile be found while the previous kernel still runs.
    if (schedule.metadata.totals != nullptr || p.key_ranges || p.is_ragged())
      await_previous_kernel();
    if (schedule.metadata.totals != nullptr) totals_ = *schedule.metadata.totals;
    if constexpr (kShares) entries_ = entry_count(p, schedule);
    if (splits_evenly()) even_.start(p, schedule, schedule.tiling.kv_heads.quotient(worker));
  }

  /// Moves `tile` on to the block's next one, if there is one. Keep `tile` between calls.
  FOVEAL_DEVICE bool next(Tile& tile) {
    const bool continues = ticket_ >= 0 && tile.pauses;
    if (!continues && !open_next(tile)) return false;
    const Tiling& tiling = schedule_.tiling;
    tile.keys = remaining_;
    if (schedule_.sums_in_chunks)
      tile.keys.hi = min(remaining_.hi, tiling.chunk_start(tiling.chunks(remaining_).lo + 1));
    remaining_.lo = tile.keys.hi;
    tile.continues = continues;
    tile.pauses = !remaining_.empty();
    tile.first_key = tiling.first_block_key(tile.keys);
    tile.blocks = tiling.blocks(tile.keys);
    if constexpr (Kind == Walk::skips_blocks) {
      tile.first_entry = -1;
      tile.starts_partial = false;
      if (has_lists() && !tile.keys.empty()) drop_hidden_blocks(tile);
    }
    return true;
  }

  /// Checks this worker's share of the members against the page table, once. It takes microseconds,
  /// so call it while a tile runs.
  FOVEAL_DEVICE void check_members() {
    if (entries_ > p_.batch) leavers_.check(p_, schedule_, worker_);
  }

 private:
  static constexpr bool kShares = Kind == Walk::shares_prefixes;
  static constexpr bool kSharesEvenly = Kind == Walk::shares_evenly;
  using Even = EvenSplit<kSharesEvenly>;

  FOVEAL_DEVICE bool has_lists() const {
    return Kind == Walk::skips_blocks && schedule_.block_lists;
  }
  FOVEAL_DEVICE bool splits_evenly() const {
    return kSharesEvenly || (Kind == Walk::splits_evenly && schedule_.even_shares.is_used);
  }

  FOVEAL_DEVICE bool open_next(Tile& tile) {
    if constexpr (kShares) {
      return (ticket_ < totals_.jobs && open_next_job(tile)) || open_prefix_of_leaver(tile);
    }
    return splits_evenly() ? open_piece(tile) : open_next_job(tile);
  }

  /// A leaver's prefix goes into the part after its splits.
  FOVEAL_DEVICE bool open_prefix_of_leaver(Tile& tile) {
    check_members();
    Leavers::Head head;
    if (!leavers_.next(schedule_, worker_, head)) return false;
    const Allotment allotment = allotment_of(p_, schedule_, head.sequence);
    const int shared_keys = open_sequence(tile, head.sequence);
    open_rows(tile, head.kv_head, 0);
    tile.first_partial = first_partial_of(tile, allotment, allotment.splits);
    remaining_ = {0, min(shareable_keys(p_, tile.sequence), shared_keys)};
    return true;
  }

  /// Sets the tile's sequence, which may be a group. Returns how many of its first keys it shares.
  FOVEAL_DEVICE int open_sequence(Tile& tile, int index) const {
    if constexpr (kShares) {
      const SharedPrefixes& prefixes = schedule_.prefixes;
      if (index >= p_.batch) {
        const PrefixGroup group = prefixes.groups[index - p_.batch];
        tile.sequence = sequence_of(prefixes, group);
        tile.first_member = group.first_member;
        return 0;
      }
      tile.first_member = -1;
    }
    tile.sequence = sequence_of(p_, index);
    return kShares ? schedule_.prefixes.memberships[index].keys : 0;
  }

  FOVEAL_DEVICE bool open_next_job(Tile& tile) {
    do {
      if (lap_ == 0) ticket_ = next_ticket();
      if (ticket_ >= totals_.jobs) return false;
    } while (!open_job(tile));
    return true;
  }

  /// A sequence that has outgrown its allotment goes whole to its first group, a row tile a lap.
  FOVEAL_DEVICE bool open_piece(Tile& tile) {
    ticket_ = 0;
    if (kSharesEvenly && stale_.has_members()) return open_stale_member(tile);
    typename Even::Piece piece{};
    while (lap_ == 0) {
      if (!even_.next(p_, schedule_, tile.sequence, piece)) return false;
      if (piece.part == 0 && lane_index() == 0)
        schedule_.metadata.allotments[piece.entry] = piece.allotment;
      if (piece.part == 0 || tile.sequence.queries <= piece.allotment.queries) break;
    }
    const int row_tile = lap_;
    const bool is_group = kSharesEvenly && piece.entry >= p_.batch;
    open_rows(tile, schedule_.tiling.kv_heads.remainder(worker_), row_tile);
    if (tile.sequence.queries > piece.allotment.queries) [[unlikely]] {
      lap_ = has_rows(tile, row_tile + 1) ? lap_ + 1 : 0;
      piece.keys = keys_of(tile.sequence, row_tile);
    } else if (piece.allotment.splits > 1 || is_group || piece.is_member) {
      tile.first_partial = first_partial_of(tile, piece.allotment, piece.part);
    }
    remaining_ = piece.keys.empty() ? KeyRange{} : piece.keys;
    if constexpr (kSharesEvenly) tile.first_member = -1;
    return !is_group || open_group(tile, schedule_.prefixes.groups[piece.entry - p_.batch]);
  }

  FOVEAL_DEVICE bool open_group(Tile& tile, const PrefixGroup& group) {
    constexpr int kLoadsInFlight = 2;
    tile.first_member = group.first_member;
    tile.is_only_reader = false;
    if (is_intact<kLoadsInFlight>(p_, schedule_.prefixes, group, remaining_)) [[likely]]
      return true;
    stale_.open(group, remaining_, tile.first_partial);
    return open_stale_member(tile);
  }

  FOVEAL_DEVICE bool open_stale_member(Tile& tile) {
    remaining_ = stale_.next_member(p_, schedule_.prefixes, tile.sequence, tile.first_partial);
    if (remaining_.empty()) remaining_ = {};
    tile.window = first_window(p_, tile.sequence);
    tile.first_member = -1;
    return true;
  }

  FOVEAL_DEVICE void drop_hidden_blocks(Tile& tile) const {
    await_previous_kernel();
    const BlockLists& lists = schedule_.block_lists;
    const Tiling& tiling = schedule_.tiling;
    const int list =
        lists.list_of(tile.sequence.index, tile.kv_head, tile.first_slab / tiling.slabs) +
        (lists.magnitudes != nullptr && lists.magnitudes->leave_faint_keys_out(p_) ? lists.lists()
                                                                                   : 0);
    const int32_t* ranks =
        lists.ranks + list * (lists.blocks + 1) + tiling.block_keys.quotient(tile.first_key);
    const int listed = ranks[tile.blocks] - ranks[0];
    tile.blocks = max(listed, 1);
    if (listed == 0) {
      tile.keys = {};
      tile.first_key = 0;
      return;
    }
    tile.first_entry = list * lists.blocks + ranks[0];
    const BlockEntry first = lists.entries[tile.first_entry];
    tile.first_key = key_of(first);
    tile.first_run = first & kLongestRun;
    tile.starts_partial = (first & kPartialBlock) != 0;
  }

  FOVEAL_DEVICE int next_ticket() {
    if (ticket_ < 0) return worker_;
    if (in_turn_) {
      // Every other round runs backwards, which evens out jobs that get cheaper or alternate.
      is_backwards_ = !is_backwards_;
      return ticket_ + 1 + 2 * (is_backwards_ ? schedule_.workers - 1 - worker_ : worker_);
    }
    await_previous_kernel();
    // Every job is followed by one draw, so the last draw wraps the counter to zero.
    const uint32_t drawn = lane_index() == 0 ? atomicInc(schedule_.counter, totals_.jobs - 1) : 0;
    return schedule_.workers + static_cast<int>(__shfl_sync(kWholeWarp, drawn, 0));
  }

  /// Spreads the dense jobs among the first half of the others, so that the tensor cores of some
  /// multiprocessors work while others stream keys.
  FOVEAL_DEVICE int job_of_ticket() const {
    const int dense = totals_.dense_jobs;
    const int mixed = dense + (totals_.jobs - dense) / 2;
    if (dense == 0 || ticket_ >= mixed || mixed > 1 << 15) return ticket_;
    const int dense_before = ticket_ * dense / mixed;
    const bool is_dense = (ticket_ + 1) * dense / mixed > dense_before;
    return is_dense ? dense_before : dense + ticket_ - dense_before;
  }

  /// The last entry that starts at or before `job`, by a 32-way search.
  FOVEAL_DEVICE Metadata::Entry entry_of(int job) const {
    int first = 0;
    for (int count = kShares ? entries_ : p_.batch;;) {
      const int step = ceil_div(count, kWarpSize);
      const int probe = lane_index() * step;
      const Metadata::Entry entry = schedule_.metadata.entries[first + min(probe, count - 1)];
      const int found =
          __popc(__ballot_sync(kWholeWarp, probe < count && entry.first_job <= job)) - 1;
      if (step == 1) {
        return {__shfl_sync(kWholeWarp, entry.first_job, found),
                __shfl_sync(kWholeWarp, entry.sequence, found)};
      }
      first += found * step;
      count = min(step, count - found * step);
    }
  }

  /// Returns whether it has rows: packed queries may end before a job.
  FOVEAL_DEVICE bool open_job(Tile& tile) {
    const Tiling& tiling = schedule_.tiling;
    int job = job_of_ticket();
    int row_tiles = schedule_.row_tiles;
    const int whole_heads = schedule_.whole_sequences * p_.kv_heads;
    const bool is_whole = job < whole_heads * row_tiles;
    const int heads_before = is_whole ? 0 : whole_heads;
    int heads = is_whole ? whole_heads : p_.batch * p_.kv_heads - whole_heads;
    Allotment allotment{.splits = is_whole ? 1 : schedule_.splits};
    int sequence = 0;
    job -= heads_before * row_tiles;
    const bool has_metadata = schedule_.metadata.entries != nullptr;
    if (has_metadata) {
      const Metadata::Entry entry = entry_of(job);
      sequence = entry.sequence;
      allotment = allotment_of(p_, schedule_, sequence);
      job -= entry.first_job;
      heads = p_.kv_heads;
      row_tiles = tiling.row_tiles(max(allotment.queries, 1));
    }

    // Sections of heads, the short one first. In a section the last rows, which see most, go first.
    const int jobs_per_head = row_tiles * allotment.splits;
    const int head_from_end = heads - 1 - take_digit(job, jobs_per_head).rest;
    const int section_end = heads - head_from_end + tiling.section_heads.remainder(head_from_end);
    const int first_head = max(section_end - tiling.section_heads.value(), 0);
    const auto [head_in_section, job_of_head] =
        take_digit(job - first_head * jobs_per_head, section_end - first_head);
    const auto [part, tiles_after] = take_digit(job_of_head, allotment.splits);
    const int head = heads_before + first_head + head_in_section;
    int row_tile = row_tiles - 1 - tiles_after;

    if (!has_metadata) {
      sequence = tiling.kv_heads.quotient(head);
      if (has_lists() && schedule_.splits == 1) {
        sequence = in_falling_order(schedule_.block_lists, sequence);
        if (section_end == heads) row_tile = shortest_last(sequence, head, row_tile);
      }
      allotment = allotment_of(p_, schedule_, sequence);
    }
    const int shared_keys = open_sequence(tile, sequence);
    const int splits = splits_of(p_, tiling, tile.sequence, allotment);
    if (splits == 0) [[unlikely]] {
      // The head's jobs share out its row tiles, in as many laps as that takes.
      row_tile = job_of_head + lap_ * jobs_per_head;
      lap_ = has_rows(tile, row_tile + jobs_per_head) ? lap_ + 1 : 0;
    }
    if (!has_rows(tile, row_tile)) return false;
    open_rows(tile, tiling.kv_heads.remainder(head), row_tile);
    remaining_ = keys_of(tile.sequence, row_tile);
    const bool joins_prefix = kShares && splits > 0 && (shared_keys > 0 || sequence >= p_.batch);
    if (joins_prefix) remaining_ = from(shared_keys, remaining_);
    if (splits > 1 || joins_prefix) {
      tile.first_partial = first_partial_of(tile, allotment, part);
      remaining_ = share_of(p_, tiling, remaining_, part, splits);
    }
    if (remaining_.empty()) remaining_ = {};
    return true;
  }

  /// The last section ends on its first row tiles. In a long call they go by the lengths of their
  /// lists instead, so that no worker draws a long tile as the others run out of work.
  FOVEAL_DEVICE int shortest_last(int sequence, int head, int row_tile) const {
    constexpr int kLeastRowTiles = 32;
    constexpr int kLeastRounds = 4;
    const BlockLists& lists = schedule_.block_lists;
    const int count = min(min(lists.row_tiles, schedule_.row_tiles), kMostRankedLists);
    if (count < kLeastRowTiles || row_tile >= count || lists.sequences > 1 ||
        totals_.jobs < kLeastRounds * schedule_.workers) {
      return row_tile;
    }
    const int first_list = lists.list_of(sequence, schedule_.tiling.kv_heads.remainder(head), 0);
    return list_of_rank(lists, first_list, count, row_tile);
  }

  FOVEAL_DEVICE bool has_rows(const Tile& tile, int row_tile) const {
    return schedule_.tiling.first_query(row_tile * schedule_.tiling.slabs) < tile.sequence.queries;
  }

  FOVEAL_DEVICE int64_t first_partial_of(const Tile& tile, const Allotment& allotment,
                                         int part) const {
    return allotment.first_partial + int64_t{part} * tile.sequence.queries * p_.heads;
  }

  /// Fills in all but the keys, for a tile whose sequence is set.
  FOVEAL_DEVICE void open_rows(Tile& tile, int kv_head, int row_tile) const {
    const Tiling& tiling = schedule_.tiling;
    tile.worker = worker_;
    tile.is_only_reader = row_tile == 0 && !has_rows(tile, 1) && !p_.indices;
    tile.window = first_window(p_, tile.sequence);
    tile.kv_head = kv_head;
    tile.first_slab = row_tile * tiling.slabs;
    tile.slabs = 1;
    while (tile.slabs < tiling.slabs &&
           tiling.first_query(tile.first_slab + tile.slabs) < tile.sequence.queries) {
      ++tile.slabs;
    }
    tile.first_partial = -1;
  }

  /// The smallest range that holds all that a row tile sees.
  FOVEAL_DEVICE KeyRange keys_of(const Sequence& s, int row_tile) const {
    const Tiling& tiling = schedule_.tiling;
    if (!p_.key_ranges) return tiling.window(p_, s, row_tile);
    KeyRange hull{s.keys, 0};
#pragma unroll 1
    for (int query = tiling.first_query(row_tile * tiling.slabs) + lane_index();
         query <= tiling.last_query(s, row_tile); query += kWarpSize) {
      const KeyRange keys = visible_keys(p_, s, query);
      if (!keys.empty()) hull = {min(hull.lo, keys.lo), max(hull.hi, keys.hi)};
    }
    return {__reduce_min_sync(kWholeWarp, hull.lo), __reduce_max_sync(kWholeWarp, hull.hi)};
  }

  const Problem& p_;
  const Schedule& schedule_;
  int worker_;
  bool in_turn_;
  bool is_backwards_ = false;
  Metadata::Totals totals_;
  int ticket_ = -1;
  /// Nonzero while a ticket has further row tiles, of a sequence that has outgrown its allotment.
  int lap_ = 0;
  /// The job's keys that no tile has covered yet.
  KeyRange remaining_;
  Even even_;
  StaleGroup stale_;
  int entries_ = 0;
  Leavers leavers_;
};

}  // namespace foveal::cuda
