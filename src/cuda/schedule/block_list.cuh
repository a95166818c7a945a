// `BlockLists` on the device. In the passes that write them, a thread block takes one list.
#pragma once

#include "cuda/schedule/tiles.cuh"

namespace foveal::cuda {

/// The keys that are sorted at a time, and the most blocks that they make.
inline constexpr int kSpanKeys = 32768;
inline constexpr int kSpanBlocks = kSpanKeys / 16;

/// What has been found in a block so far. One that has both is partial.
inline constexpr uint32_t kShowsAKey = static_cast<uint32_t>(Cover::full);
inline constexpr uint32_t kChangesAScore = static_cast<uint32_t>(Cover::hidden);
inline constexpr uint32_t kPartial = kShowsAKey | kChangesAScore;

/// The rows of the mask that a list's row tile reads.
struct ListedRows {
  int sequence;
  int first_head;
  int heads;
  int first_query;
  int queries;

  FOVEAL_DEVICE ListedRows(const Schedule& schedule, int list) {
    const BlockLists& lists = schedule.block_lists;
    const Tiling& tiling = schedule.tiling;
    const auto [row_tile, head_of_batch] = take_digit(list, lists.row_tiles);
    const auto [kv_head, index] = take_digit(head_of_batch, lists.kv_heads);
    sequence = index;
    heads = lists.heads / lists.kv_heads;
    first_head = kv_head * heads;
    first_query = tiling.first_query(row_tile * tiling.slabs);
    queries = tiling.last_query({.queries = lists.queries}, row_tile) + 1 - first_query;
  }
};

/// Writes one list, a span of keys at a time. All lanes of one warp call it together.
class ListWriter {
 public:
  FOVEAL_DEVICE ListWriter(const Schedule& schedule, int list)
      : lists_(schedule.block_lists), block_keys_(schedule.tiling.block_keys), list_(list) {}

  /// Lists the blocks whose findings have one of the `wanted` bits.
  FOVEAL_DEVICE void add(const uint32_t* findings, int first_key, int blocks, uint32_t wanted) {
    BlockEntry* entries = lists_.entries + list_ * lists_.blocks;
    int32_t* ranks = lists_.ranks + list_ * (lists_.blocks + 1) + block_keys_.quotient(first_key);
    for (int first = 0; first < blocks; first += kWarpSize) {
      const int block = first + lane_index();
      const uint32_t found = block < blocks ? findings[block] : 0;
      const uint32_t shown = __ballot_sync(kWholeWarp, (found & wanted) != 0);
      const int rank = listed_ + __popc(shown & ((1U << lane_index()) - 1));
      const uint32_t full =
          __ballot_sync(kWholeWarp, (found & wanted) != 0 && (found & kChangesAScore) == 0);
      const int run = min(__ffs(static_cast<int>(~(full >> lane_index() >> 1))) - 1, kLongestRun);
      if (block < blocks) ranks[block] = rank;
      if ((found & wanted) != 0) {
        entries[rank] = first_key + block * block_keys_.value() + run +
                        ((found & kChangesAScore) != 0 ? kPartialBlock : 0);
      }
      listed_ += __popc(shown);
    }
    if (lane_index() == 0) ranks[blocks] = listed_;
    __syncwarp();
  }

 private:
  const BlockLists& lists_;
  const Divisor& block_keys_;
  int list_;
  int listed_ = 0;
};

/// After the rows of a boolean mask, `BlockLists::bits` has one for each list: the keys that any of
/// its rows sees.
FOVEAL_DEVICE uint32_t* keys_seen_by_list(const BlockLists& lists, int list) {
  return lists.bits + (lists.sequences * lists.heads * lists.queries + list) * lists.bit_groups * 4;
}

FOVEAL_DEVICE int length_of(const BlockLists& lists, int list) {
  return lists.ranks[(list + 1) * (lists.blocks + 1) - 1];
}

/// The sequence that takes the `place`th turn. The last 32 go from the longest list to the
/// shortest, so that a padded batch does not end on a few long tiles. All lanes of a warp call it
/// together.
FOVEAL_DEVICE int in_falling_order(const BlockLists& lists, int place) {
  const int first = max(lists.sequences - kWarpSize, 0);
  if (lists.sequences == 1 || place < first) return place;
  await_previous_kernel();
  const int own = first + lane_index();
  const int list = lists.list_of(own, 0, lists.row_tiles - 1);
  const int length = own < lists.sequences ? length_of(lists, list) : -1;
  // No two are equal.
  const int key = min(length, kSpanBlocks) * kWarpSize + kWarpSize - 1 - lane_index();
  int longer = 0;
#pragma unroll 8
  for (int lane = 0; lane < kWarpSize; ++lane)
    longer += __shfl_sync(kWholeWarp, key, lane) > key ? 1 : 0;
  return first + __ffs(static_cast<int>(__ballot_sync(kWholeWarp, longer == place - first))) - 1;
}

inline constexpr int kMostRankedLists = 128;

/// Which of `count` adjacent lists has `rank` shorter ones, where the earlier of two equal lists
/// counts as shorter. All lanes of a warp call it together.
FOVEAL_DEVICE int list_of_rank(const BlockLists& lists, int first_list, int count, int rank) {
  await_previous_kernel();
  int keys[kMostRankedLists / kWarpSize];
  FOVEAL_UNROLL
  for (int n = 0; n < kMostRankedLists / kWarpSize; ++n) {
    const int own = n * kWarpSize + lane_index();
    keys[n] =
        own < count
            ? min(length_of(lists, first_list + own), kSpanBlocks - 1) * kMostRankedLists + own
            : kMaxCount;
  }
  // The wanted key, a bit at a time.
  int found = 0;
#pragma unroll 1
  for (int bit = kSpanBlocks * kMostRankedLists / 2; bit > 0; bit /= 2) {
    int shorter = 0;
    for (const int key : keys) shorter += key < found + bit ? 1 : 0;
    if (__reduce_add_sync(kWholeWarp, shorter) <= rank) found += bit;
  }
  return found % kMostRankedLists;
}

/// How each such pass starts. It stands in for the kernel that would zero the counter.
FOVEAL_DEVICE void begin_lists(const Schedule& schedule) {
  await_previous_kernel();
  if (blockIdx.x != 0 || threadIdx.x != 0) return;
  if (schedule.counter != nullptr) *schedule.counter = 0;
  if (schedule.block_lists.magnitudes != nullptr) *schedule.block_lists.magnitudes = {};
}

/// Queues the pass for a `BlockMask`.
void list_masked_blocks(const Problem& p, const Schedule& schedule, const Context& context);

}  // namespace foveal::cuda
