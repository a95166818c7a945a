// The device's side of a schedule: from a job's number to its tile, and from a tile to its rows.
#pragma once

#include "cuda/ptx/ptx.cuh"
#include "cuda/schedule/even_split.cuh"
#include "cuda/schedule/schedule.hpp"

namespace foveal::cuda {

/// What the kernels before and after the attention kernel are launched with.
struct ScheduledProblem {
  Problem problem;
  Schedule schedule;
};

struct alignas(16) Tile {
  Sequence sequence;
  /// Query 0's window before it is cut to the keys. Each later query's is one further on.
  KeyRange window;
  int worker;
  int kv_head;
  int first_slab;
  /// How many of its slabs have rows.
  int slabs;
  /// No row sees a key outside these, and none outside them may be looked up in a page table.
  KeyRange keys;
  /// The key that block 0 starts at. A tile with no keys still has one block, wholly hidden.
  int first_key;
  int blocks;
  /// Where its blocks start in `BlockLists::entries`, or -1 if they are adjacent.
  int first_entry;
  /// Where the tile's sequence starts among this split's partial rows, or -1 if it is not split.
  int64_t first_partial;
  /// A job that is summed in chunks runs them as consecutive tiles. Each but the
  /// last pauses, leaving its result in the worker's own partial rows, and each but the first
  /// continues.
  bool continues;
  bool pauses;
  /// No other tile reads its keys.
  bool is_only_reader;
  bool starts_partial;

  FOVEAL_DEVICE bool is_partial() const { return pauses | (first_partial >= 0); }
};

/// The rows of a block that hold real values. The others may hold NaN that nobody wrote, as past
/// the sequence's end or in padding, and kernels that load whole blocks zero them.
FOVEAL_DEVICE KeyRange written_rows(const Problem& p, const Tile& tile, int first_key) {
  if (!p.key_ranges || p.lists_keys()) return {0, tile.sequence.keys - first_key};
  return {tile.keys.lo - first_key, tile.keys.hi - first_key};
}

template <int Keys>
FOVEAL_DEVICE bool is_whole_block(KeyRange rows) {
  return rows.lo <= 0 && rows.hi >= Keys;
}

/// A row past the end of the queries stands in for the last one, so that it is safe to read with.
struct Row {
  int query;
  int head;
  bool exists;
};

FOVEAL_DEVICE Row row_of(const Tiling& tiling, const Tile& tile, int row) {
  const int slab = tile.first_slab + tiling.slab_rows.quotient(row);
  const int row_in_slab = tiling.slab_rows.remainder(row);
  const int query_in_slab = tiling.slab_heads.quotient(row_in_slab);
  const int query = tiling.first_query(slab) + min(query_in_slab, tiling.slab_queries - 1);
  return {min(query, tile.sequence.queries - 1),
          tiling.first_head(tile.kv_head, slab) + tiling.slab_heads.remainder(row_in_slab),
          query_in_slab < tiling.slab_queries && query < tile.sequence.queries};
}

FOVEAL_DEVICE KeyRange visible_keys(const Problem& p, const Tile& tile, const Row& row) {
  KeyRange keys{tile.window.lo + row.query, min(tile.window.hi + row.query, tile.keys.hi)};
  if (p.key_ranges) {
    const KeyRange given = visible_keys(p, tile.sequence, row.query);
    keys = {given.lo, min(given.hi, keys.hi)};
  }
  return {clamp(keys.lo, 0, keys.hi), max(keys.hi, 0)};
}

FOVEAL_DEVICE int64_t partial_index(const Problem& p, const Tile& tile, const Row& row) {
  return tile.first_partial + int64_t{row.query} * p.heads + row.head;
}

FOVEAL_DEVICE Allotment allotment_of(const Problem& p, const Schedule& schedule, int sequence) {
  if (schedule.metadata.allotments != nullptr) return schedule.metadata.allotments[sequence];
  const int64_t split_before = sequence - schedule.whole_sequences;
  return {planned_queries(p), split_before < 0 ? 1 : schedule.splits,
          split_before * schedule.splits * planned_queries(p) * p.heads};
}

/// Into how many parts a sequence's keys are cut. Zero if it has outgrown its allotment: it then
/// has no room for partial results, and is not split.
FOVEAL_DEVICE int splits_of(const Problem& p, const Tiling& tiling, const Sequence& s,
                            const Allotment& allotment) {
  if (s.queries > allotment.queries) return 0;
  if (!p.batch_invariant || allotment.splits == 1) [[likely]]
    return allotment.splits;
  return tiling.chunks(Tiling::window(p, s)).size() > allotment.splits ? 0 : allotment.splits;
}

struct Digit {
  int digit;
  int rest;
};

FOVEAL_DEVICE Digit take_digit(uint32_t number, uint32_t base) {
  if (base == 1) return {0, static_cast<int>(number)};
  return {static_cast<int>(number % base), static_cast<int>(number / base)};
}

/// One split's keys: whole blocks, or under `batch_invariant` one chunk.
FOVEAL_DEVICE KeyRange share_of(const Problem& p, const Tiling& tiling, KeyRange keys, int split,
                                int splits) {
  const Digit blocks = take_digit(tiling.blocks(keys), splits);
  const auto boundary = [&](int part) {
    if (p.batch_invariant) return tiling.chunk_start(tiling.chunks(keys).lo + part);
    const int block = blocks.rest * part + min(part, blocks.digit);
    return tiling.first_block_key(keys) + block * tiling.block_keys.value();
  };
  return {max(keys.lo, boundary(split)), min(keys.hi, boundary(split + 1))};
}

/// What a kernel's walk is compiled for, beside dealing out jobs. It matches its `TileShape`.
enum class Walk { plain, skips_blocks, splits_evenly };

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
    if (schedule.metadata.totals != nullptr || p.key_ranges || p.is_ragged() || has_lists())
      await_previous_kernel();
    if (schedule.metadata.totals != nullptr) totals_ = *schedule.metadata.totals;
    if (splits_evenly()) even_.start(p, schedule, schedule.tiling.kv_heads.quotient(worker));
  }

  /// Moves `tile` on to the block's next one, if there is one. Keep `tile` between calls.
  FOVEAL_DEVICE bool next(Tile& tile) {
    const bool continues = ticket_ >= 0 && tile.pauses;
    if (!continues && !(splits_evenly() ? open_piece(tile) : open_next_job(tile))) return false;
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

 private:
  FOVEAL_DEVICE bool has_lists() const {
    return Kind == Walk::skips_blocks && schedule_.block_lists;
  }
  FOVEAL_DEVICE bool splits_evenly() const {
    return Kind == Walk::splits_evenly && schedule_.even_shares.is_used;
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
    EvenSplit::Piece piece{};
    while (lap_ == 0) {
      if (!even_.next(p_, schedule_, tile.sequence, piece)) return false;
      if (piece.part == 0 && lane_index() == 0)
        schedule_.metadata.allotments[tile.sequence.index] = piece.allotment;
      if (piece.part == 0 || tile.sequence.queries <= piece.allotment.queries) break;
    }
    const int row_tile = lap_;
    open_rows(tile, schedule_.tiling.kv_heads.remainder(worker_), row_tile);
    if (tile.sequence.queries > piece.allotment.queries) [[unlikely]] {
      lap_ = has_rows(tile, row_tile + 1) ? lap_ + 1 : 0;
      piece.keys = keys_of(tile.sequence, row_tile);
    } else if (piece.allotment.splits > 1) {
      tile.first_partial = first_partial_of(tile, piece.allotment, piece.part);
    }
    remaining_ = piece.keys.empty() ? KeyRange{} : piece.keys;
    return true;
  }

  FOVEAL_DEVICE void drop_hidden_blocks(Tile& tile) const {
    const BlockLists& lists = schedule_.block_lists;
    const Tiling& tiling = schedule_.tiling;
    const int list =
        lists.list_of(tile.sequence.index, tile.kv_head, tile.first_slab / tiling.slabs);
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
    tile.first_key = first & ~kPartialBlock;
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
    for (int count = p_.batch;;) {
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
      allotment = allotment_of(p_, schedule_, sequence);
    }
    tile.sequence = sequence_of(p_, sequence);
    const int splits = splits_of(p_, tiling, tile.sequence, allotment);
    if (splits == 0) [[unlikely]] {
      // The head's jobs share out its row tiles, in as many laps as that takes.
      row_tile = job_of_head + lap_ * jobs_per_head;
      lap_ = has_rows(tile, row_tile + jobs_per_head) ? lap_ + 1 : 0;
    }
    if (!has_rows(tile, row_tile)) return false;
    open_rows(tile, tiling.kv_heads.remainder(head), row_tile);
    remaining_ = keys_of(tile.sequence, row_tile);
    if (splits > 1) {
      tile.first_partial = first_partial_of(tile, allotment, part);
      remaining_ = share_of(p_, tiling, remaining_, part, splits);
    }
    if (remaining_.empty()) remaining_ = {};
    return true;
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
    const auto saturated = [&](int64_t offset) {
      return static_cast<int>(
          clamp<int64_t>(tile.sequence.q_start + offset, -kMaxCount, kMaxCount));
    };
    tile.window = {saturated(-p_.before), saturated(p_.after + 1)};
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
  EvenSplit even_;
};

}  // namespace foveal::cuda
