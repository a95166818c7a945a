// For kernels that fetch keys a row at a time: where a row is, and how fp8_bf16 becomes bf16.
#pragma once

#include "cuda/ptx/fragment.cuh"
#include "cuda/schedule/faults.cuh"
#include "cuda/schedule/tiles.cuh"

namespace foveal::cuda {

/// The last sequence that starts at or before a packed token, by a 32-way search.
FOVEAL_DEVICE int sequence_at(const Problem& p, int token) {
  int first = 0;
  for (int count = p.batch; count > 1;) {
    const int step = ceil_div(count, kWarpSize);
    const int probe = lane_index() * step;
    const bool has_started = probe < count && p.q_offsets.integer(first + probe) <= token;
    const int found = max(__popc(__ballot_sync(kWholeWarp, has_started)) - 1, 0);
    first += found * step;
    count = min(step, count - found * step);
  }
  return first;
}

/// Where a tile's keys are: their sequence, and the query that lists them, if one does.
struct Listing {
  Sequence sequence;
  Slot query;
  KeyRange visible;
};

/// All lanes of a warp call this together, with the call as it was before it was scheduled.
FOVEAL_DEVICE Listing listing_of(const Problem& p, const Tiling& tiling, const Tile& tile) {
  if (!p.lists_keys()) return {tile.sequence, {}, {}};
  const Slot slot = query_slot(p, tile.sequence, tiling.first_query(tile.first_slab));
  if (p.is_ragged() || p.key_ranges) await_previous_kernel();
  const Sequence s = sequence_of(p, p.q_offsets ? sequence_at(p, slot.token) : slot.outer);
  return {s, slot, visible_keys(p, s, slot.token - s.first_query)};
}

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
FOVEAL_DEVICE void find_row(const Problem& p, const Listing& listing, const Tile& tile, int place,
                            bool is_values, FaultCode* fault_flag, Use use) {
  const auto& [s, query, visible] = listing;
  if (!tile.keys.contains(place)) return;
  int key = place;
  if (p.lists_keys()) {
    const int entry = place - p.extra.index_count;
    if (entry < 0) {
      key = listed_key<BlockKeys>(p.extra.indices, p.extra.index_count, query, place);
      if (key < 0 || key >= p.extra.keys) {
        return report_if_bad_index(FaultKind::extra_indices, s.index, key, p.extra.keys,
                                   fault_flag);
      }
      return use(is_values ? p.extra.v : p.extra.k, extra_slot(p.extra, s, key));
    }
    key = p.indices ? listed_key<BlockKeys>(p.indices, p.index_count, query, entry)
                    : visible.lo + entry;
    if (!visible.contains(key)) {
      if (p.indices) report_if_bad_index(FaultKind::indices, s.index, key, s.keys, fault_flag);
      return;
    }
  }
  use(is_values ? p.v : p.k, key_slot(p, s, key));
}

/// Hides the keys of a block that have no bit.
FOVEAL_DEVICE void hide_unlisted(Fragment<64>& scores, uint2 listed) {
  if (__all_sync(kWholeWarp, (listed.x & listed.y) == ~0U)) return;
  const uint32_t words[2] = {listed.x >> first_column(), listed.y >> first_column()};
  scores.for_each([&](int, int n, float& x) {
    if ((words[column_step(n) / 32] & 1U << column_step(n) % 32) == 0) x = -kInfinity;
  });
}

/// Eight e4m3 codes times a power of two, which bf16 holds exactly.
FOVEAL_DEVICE uint4 widen_codes(uint32_t low, uint32_t high, __nv_bfloat162 scale) {
  const auto widen = [&](uint32_t codes) {
    uint32_t halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(codes)));
    const float2 pair = unpack<Half>(halves);
    const uint32_t bits = __byte_perm(__float_as_uint(pair.x), __float_as_uint(pair.y), 0x7632);
    return same_bits<uint32_t>(__hmul2(same_bits<__nv_bfloat162>(bits), scale));
  };
  return {widen(low), widen(low >> 16), widen(high), widen(high >> 16)};
}

}  // namespace foveal::cuda
