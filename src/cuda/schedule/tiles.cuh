// The device's side of a schedule: a tile, its rows and its share of the keys.
#pragma once

#include "cuda/ptx/ptx.cuh"
#include "cuda/schedule/schedule.hpp"
#include "cuda/schedule/shared_prefixes.cuh"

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
  /// With `SharedPrefixes`: where a group's queries start in `members`, or -1 for a sequence.
  int first_member;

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
  uint8_t first_run;

  FOVEAL_DEVICE bool is_partial() const { return pauses | (first_partial >= 0); }
};

/// `Tile::window`.
FOVEAL_DEVICE KeyRange first_window(const Problem& p, const Sequence& s) {
  const auto saturated = [&](int64_t offset) {
    return static_cast<int>(clamp<int64_t>(s.q_start + offset, -kMaxCount, kMaxCount));
  };
  return {saturated(-p.before), saturated(p.after + 1)};
}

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
  const int head = tiling.first_head(tile.kv_head, slab) + tiling.slab_heads.remainder(row_in_slab);
  return {
      min(query, tile.sequence.queries - 1), min(head, tiling.heads - 1),
      query_in_slab < tiling.slab_queries && query < tile.sequence.queries && head < tiling.heads};
}

FOVEAL_DEVICE KeyRange visible_keys(const Problem& p, const Tile& tile, const Row& row) {
  KeyRange keys{tile.window.lo + row.query, min(tile.window.hi + row.query, tile.keys.hi)};
  if (p.key_ranges) {
    const KeyRange given = visible_keys(p, tile.sequence, row.query);
    keys = {given.lo, min(given.hi, keys.hi)};
  }
  return {clamp(keys.lo, 0, keys.hi), max(keys.hi, 0)};
}

/// Where one of a tile's queries lies in q. Those of a group are its members' tokens.
template <class AnyTile>
FOVEAL_DEVICE Slot query_slot(const Problem& p, const Schedule& schedule, const AnyTile& tile,
                              int query) {
  if (!schedule.prefixes || tile.first_member < 0) return query_slot(p, tile.sequence, query);
  const Slot slot =
      query_slot(p, sequence_of(p, schedule.prefixes.members[tile.first_member + query]), 0);
  // A member may have lost its token since the group was found.
  return {slot.outer, min(slot.token, p.q.token_count - 1)};
}

FOVEAL_DEVICE KeyRange from(int first_key, KeyRange keys) {
  return {max(keys.lo, first_key), keys.hi};
}

/// How many entries and allotments the metadata has.
FOVEAL_DEVICE int entry_count(const Problem& p, const Schedule& schedule) {
  return p.batch + (schedule.prefixes ? *schedule.prefixes.group_count : 0);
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

}  // namespace foveal::cuda
