// The pass that writes `BlockLists` from a `BlockMask`, whose blocks need not be the kernel's.
#include "cuda/runtime/runtime.hpp"
#include "cuda/schedule/block_list.cuh"

namespace foveal::cuda {
namespace {

constexpr int kThreads = 256;

class Lister {
 public:
  FOVEAL_DEVICE Lister(const Problem& p, const Schedule& schedule, int list)
      : p_(p),
        mask_(p.block_mask),
        block_keys_(schedule.tiling.block_keys.value()),
        rows_(schedule, list),
        first_plane_(mask_.block_heads.quotient(rows_.first_head)),
        planes_(mask_.block_heads.quotient(rows_.first_head + rows_.heads - 1) + 1 - first_plane_),
        writer_(schedule, list) {}

  FOVEAL_DEVICE void run() {
    __shared__ uint32_t findings[kSpanBlocks];
    for (int first_key = 0; first_key < p_.max_keys; first_key += kSpanKeys) {
      const int blocks = ceil_div(min(p_.max_keys - first_key, kSpanKeys), block_keys_);
      for (int block = static_cast<int>(threadIdx.x); block < blocks; block += kThreads) {
        findings[block] = sort_by_blocks(keys_of(first_key, block));
      }
      __syncthreads();
      if (mask_.partial_blocks > 0) {
        for (int block = warp_index(); block < blocks; block += kThreads / kWarpSize) {
          if (findings[block] != kPartial) continue;
          const uint32_t found = sort_by_bits(keys_of(first_key, block));
          if (lane_index() == 0) findings[block] = found;
        }
        __syncthreads();
      }
      if (warp_index() == 0) writer_.add(findings, first_key, blocks, kShowsAKey);
      __syncthreads();
    }
  }

 private:
  FOVEAL_DEVICE KeyRange keys_of(int first_key, int block) const {
    const int lo = first_key + block * block_keys_;
    return {lo, min(lo + block_keys_, p_.max_keys)};
  }

  /// A head that reads the `n`th of the list's planes of blocks.
  FOVEAL_DEVICE int head_of(int n) const { return (first_plane_ + n) * mask_.block_heads.value(); }

  FOVEAL_DEVICE uint32_t sort_by_blocks(KeyRange keys) const {
    Cover all = Cover::nothing;
    for (int n = 0; n < planes_ && all != Cover::partial; ++n) {
      all = all | mask_.cover(rows_.sequence, head_of(n), rows_.first_query,
                              rows_.first_query + rows_.queries - 1, keys.lo, keys.hi - 1);
    }
    return static_cast<uint32_t>(all);
  }

  /// A part of a partial block may be hidden or full. A warp reads the tile's words, from both ends
  /// so that an edge across it is found at once.
  FOVEAL_DEVICE uint32_t sort_by_bits(KeyRange keys) const {
    const int words = ceil_div(keys.size(), kWordKeys);
    const int items = planes_ * rows_.queries * words;
    uint32_t all = 0;
    for (int first = 0; first < items && all != kPartial; first += kWarpSize) {
      const int n = min(first + lane_index(), items - 1);
      const auto [index, row] = take_digit(n % 2 == 0 ? n / 2 : items - 1 - n / 2, words);
      const auto [query, plane] = take_digit(row, rows_.queries);
      const int key = keys.lo + index * kWordKeys;
      const uint32_t wanted = lowest_bits(min(keys.hi - key, kWordKeys));
      const uint32_t shown =
          mask_.shown_from(rows_.sequence, head_of(plane), rows_.first_query + query, key) & wanted;
      all |= __reduce_or_sync(
          kWholeWarp, (shown != 0 ? kShowsAKey : 0) | (shown != wanted ? kChangesAScore : 0));
    }
    return all;
  }

  const Problem& p_;
  const MaskBlocks& mask_;
  const int block_keys_;
  const ListedRows rows_;
  const int first_plane_;
  const int planes_;
  ListWriter writer_;
};

__global__ void __launch_bounds__(kThreads)
    list_kernel(const __grid_constant__ ScheduledProblem args) {
  Lister lister(args.problem, args.schedule, static_cast<int>(blockIdx.x));
  begin_lists(args.schedule);
  lister.run();
}

}  // namespace

void list_masked_blocks(const Problem& p, const Schedule& schedule, const Context& context) {
  launch(list_kernel, {p, schedule}, {schedule.block_lists.lists(), kThreads}, p.device, context);
}

}  // namespace foveal::cuda
