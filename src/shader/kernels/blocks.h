// The blocks of keys that a tile walks through. One thread finds each key, a block ahead, so that
// dense, paged and listed keys look the same to all that follows.
#pragma once

#include "shader/kernels/layout.h"
#include "shader/kernels/tile.h"

namespace kernels {

/// Where a row is stored, as an entry of a table in threadgroup memory.
struct Place {
  int64_t offset;
  Slot slot;

  FOVEAL_INLINE bool exists() const { return slot.outer >= 0; }
};

FOVEAL_INLINE Slot nowhere() { return {-1, 0}; }

FOVEAL_INLINE void write_place(Shared table, int index, const constant Rows& rows, Slot slot,
                               int head) {
  const int64_t offset = offset_of(rows.values, slot.outer, slot.token, head);
  store(table + index * kPlaceBytes,
        uint4{uint(offset), uint(offset >> 32), uint(slot.outer), uint(slot.token)});
}

FOVEAL_INLINE Place read_place(Shared table, int index) {
  const uint4 words = load<uint4>(table + index * kPlaceBytes);
  return {int64_t(uint64_t(words[1]) << 32 | words[0]), {int(words[2]), int(words[3])}};
}

struct Block {
  int first_key;  ///< Of a block that is not listed.
  bool is_extra;
  bool is_listed;
  Shared key_places;
  Shared value_places;
  Shared keys;  ///< Each column's key as an int, or -1.
};

/// Blocks start at multiples of `Keys`, so a row meets the same ones in whatever tile it is. Those
/// of the extra segment come last in the first pass.
template <int Keys>
struct Blocks {
  KeyRange range;
  int first_extra;
  /// The share of the tile's split.
  int first;
  int end;

  FOVEAL_INLINE Blocks(const constant Attention& a, Features f, Tile tile, int lane) {
    range = keys_of(a, f, tile, lane);
    const bool is_listed = has(f, Option::indices);
    const int start = max(is_listed || range.lo >= range.hi ? 0 : range.lo, a.pass_start) / Keys;
    const int entries = min(is_listed ? a.segments[0].index_count : range.hi, a.pass_end);
    first_extra = max(range.lo < range.hi ? ceil_div(entries, Keys) : 0, start);
    const bool has_extra = has(f, Option::extra) && tile.s.index < a.batch && a.pass_start == 0;
    const int stop = first_extra + (has_extra ? ceil_div(a.segments[1].index_count, Keys) : 0);
    const int share = ceil_div(stop - start, a.splits);
    first = start + tile.split * share;
    end = min(first + share, stop);
  }

  FOVEAL_INLINE Block block(Features f, Shared memory, int index) const {
    Shared table = memory + index % 2 * Keys * (2 * kPlaceBytes + 4);
    const bool is_extra = has(f, Option::extra) && index >= first_extra;
    return {(is_extra ? index - first_extra : index) * Keys,
            is_extra,
            is_extra || has(f, Option::indices),
            table,
            table + Keys * kPlaceBytes,
            table + 2 * Keys * kPlaceBytes};
  }

  /// Fills a block's table. It takes a barrier before that can be read.
  FOVEAL_INLINE void locate(const constant Attention& a, Features f, Tile tile, Thread t,
                            int index) const {
    if (t.index >= Keys || index >= end) return;
    const Block b = block(f, t.memory, index);
    const constant Segment& segment = a.segments[b.is_extra ? 1 : 0];
    int key = b.first_key + t.index;
    if (b.is_listed) {
      const Slot query = row_of(a, f, tile, 0).slot;
      key = key < segment.index_count ? load<int>(at(segment.indices, query, key)) : -1;
    }
    Slot slot = nowhere();
    if (!contains(b.is_extra ? KeyRange{0, a.extra_keys} : range, key)) {
      key = -1;
    } else if (!b.is_extra) {
      slot = key_slot(a, f, tile.s, key);
    } else if (has(f, Option::pooled_extra)) {
      slot = {key / segment.k.token_count, key % segment.k.token_count};
    } else {
      slot = {tile.s.index, key};
    }
    write_place(b.key_places, t.index, segment.k, slot, tile.kv_head);
    write_place(b.value_places, t.index, segment.v, slot, tile.kv_head);
    store(b.keys + t.index * 4, key);
  }
};

}  // namespace kernels
