// For kernels that fetch keys a row at a time: where a row is, and how fp8_bf16 becomes bf16.
#pragma once

#include "cuda/tiles.cuh"

namespace foveal::cuda {

/// Reads an entry of a query's list, and asks for the one that the lane reads in the next block.
template <int BlockKeys>
FOVEAL_DEVICE int listed_key(const View<3>& list, int count, Slot query, int entry) {
  const std::byte* at = list.at(query.outer, query.token, entry);
  if (entry + BlockKeys < count) prefetch_to_l2(at + BlockKeys * list.strides[2]);
  return load<int32_t>(at);
}

/// Calls `use(rows, slot)` on what is at a place in the tile, if a row of the tile may see it.
/// Where queries list their keys, the extra segment's come first, then `indices` or the query's
/// window.
template <int BlockKeys, class Use>
FOVEAL_DEVICE void find_row(const Problem& p, const Tiling& tiling, const Tile& tile, int place,
                            bool is_values, Use use) {
  if (!tile.keys.contains(place)) return;
  Sequence s = tile.sequence;
  int key = place;
  if (p.lists_keys()) {
    const int query = tiling.first_query(tile.first_slab);
    const Slot slot = query_slot(p, s, query);
    const int entry = place - p.extra.index_count;
    if (entry < 0) {
      key = listed_key<BlockKeys>(p.extra.indices, p.extra.index_count, slot, place);
      if (key < 0 || key >= p.extra.keys) return;
      return use(is_values ? p.extra.v : p.extra.k, extra_slot(p.extra, s, key));
    }
    if (p.indices) key = listed_key<BlockKeys>(p.indices, p.index_count, slot, entry);
    s = sequence_of(p, s.index);
    s.first_query = tile.sequence.first_query;
    const KeyRange visible = visible_keys(p, s, query);
    if (!p.indices) key = visible.lo + entry;
    if (!visible.contains(key)) return;
  }
  use(is_values ? p.v : p.k, key_slot(p, s, key));
}

/// Eight e4m3 codes times a power of two, which bf16 holds exactly.
FOVEAL_DEVICE uint4 widen_codes(uint32_t low, uint32_t high, __nv_bfloat162 scale) {
  const auto widen = [&](uint32_t codes) {
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(codes)));
    return same_bits<uint32_t>(__hmul2(__float22bfloat162_rn(unpack<Half>(halves)), scale));
  };
  return {widen(low), widen(low >> 16), widen(high), widen(high >> 16)};
}

}  // namespace foveal::cuda
