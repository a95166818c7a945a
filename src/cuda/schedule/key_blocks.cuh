// The cursor over a tile's blocks of keys, for every loop that loads or multiplies them:
//
//     for (KeyBlocks<Keys> block(schedule, tile); block; block.advance()) use(block.first_key());
#pragma once

#include "cuda/schedule/tiles.cuh"

namespace foveal::cuda {

/// With `CanSkip` it follows the tile's list of blocks, if there is one, and reads it only where a
/// run ends. Without, the blocks are adjacent and it is two counters.
template <int Keys, bool CanSkip = false>
class KeyBlocks {
 public:
  static constexpr bool kCanSkip = CanSkip;

  KeyBlocks() = default;
  /// All lanes of a warp call this together.
  FOVEAL_DEVICE KeyBlocks(const Schedule& schedule, const Tile& tile)
      : entry_(uniform(tile.first_key + (CanSkip && tile.starts_partial ? kPartialBlock : 0))),
        left_(uniform(tile.blocks)) {
    if constexpr (CanSkip) {
      // `threadIdx.y` is 0. If the compiler knew that lanes agree, it would await each load at
      // once.
      index_ = tile.first_entry + static_cast<int>(threadIdx.y);
      entries_ = schedule.block_lists.entries;
      start_run(uniform(tile.first_entry < 0 ? tile.blocks : tile.first_run));
    }
  }

  /// For loads that run ahead of the cursor: where the tile's `index`th block starts.
  FOVEAL_DEVICE static int first_key_of(const Schedule& schedule, const Tile& tile, int index) {
    if (!CanSkip || tile.first_entry < 0) return tile.first_key + index * Keys;
    return key_of(schedule.block_lists.entries[tile.first_entry + index]);
  }

  FOVEAL_DEVICE explicit operator bool() const { return left_ > 0; }
  FOVEAL_DEVICE int first_key() const { return CanSkip ? entry_ & ~kPartialBlock : entry_; }
  /// Where the next block starts, if there is one.
  FOVEAL_DEVICE int next_key() const {
    return CanSkip && left_ - 1 == left_after_run_ ? key_of(next_entry_) : first_key() + Keys;
  }
  /// Whether the list says that the mask or bias changes a score in this block.
  FOVEAL_DEVICE bool is_partial() const { return CanSkip && (entry_ & kPartialBlock) != 0; }
  /// The blocks from this one to the tile's end.
  FOVEAL_DEVICE int left() const { return left_; }
  FOVEAL_DEVICE bool is_last() const { return left_ == 1; }

  FOVEAL_DEVICE void advance() {
    --left_;
    entry_ = first_key() + Keys;
    if (CanSkip && left_ == left_after_run_) {
      const BlockEntry next = uniform(next_entry_);
      entry_ = next & ~kLongestRun;
      start_run(next & kLongestRun);
    }
  }

 private:
  /// The load has at least a whole block's time to land.
  FOVEAL_DEVICE void start_run(int run) {
    left_after_run_ = left_ - 1 - run;
    if (left_after_run_ <= 0) return;
    index_ += run + 1;
    next_entry_ = entries_[index_];
  }

  BlockEntry entry_ = 0;
  int left_ = 0;
  int left_after_run_ = 0;
  const BlockEntry* entries_ = nullptr;
  int index_ = 0;
  BlockEntry next_entry_ = 0;
};

}  // namespace foveal::cuda
