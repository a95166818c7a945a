// The cursor over a tile's blocks of keys, for every loop that loads or multiplies them:
//
//     for (KeyBlocks<Keys> block(schedule, tile); block; block.advance()) use(block.first_key());
#pragma once

#include "cuda/schedule/tiles.cuh"

namespace foveal::cuda {

/// With `CanSkip` it follows the tile's list of blocks, if there is one. Without, the blocks are
/// adjacent and it is two counters.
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
      const int first = uniform(tile.first_entry);
      listed_ = first < 0 ? nullptr : schedule.block_lists.entries + first;
      look_ahead();
    }
  }

  /// For loads that run ahead of the cursor: where the tile's `index`th block starts.
  FOVEAL_DEVICE static int first_key_of(const Schedule& schedule, const Tile& tile, int index) {
    if (!CanSkip || tile.first_entry < 0) return tile.first_key + index * Keys;
    return schedule.block_lists.entries[tile.first_entry + index] & ~kPartialBlock;
  }

  FOVEAL_DEVICE explicit operator bool() const { return left_ > 0; }
  FOVEAL_DEVICE int first_key() const { return CanSkip ? entry_ & ~kPartialBlock : entry_; }
  /// Where the next block starts, if there is one.
  FOVEAL_DEVICE int next_key() const {
    return CanSkip && listed_ != nullptr ? next_entry_ & ~kPartialBlock : first_key() + Keys;
  }
  /// Whether the list says that the mask or bias changes a score in this block.
  FOVEAL_DEVICE bool is_partial() const { return CanSkip && (entry_ & kPartialBlock) != 0; }
  /// The blocks from this one to the tile's end.
  FOVEAL_DEVICE int left() const { return left_; }
  FOVEAL_DEVICE bool is_last() const { return left_ == 1; }

  FOVEAL_DEVICE void advance() {
    --left_;
    if (CanSkip && listed_ != nullptr) {
      entry_ = uniform(next_entry_);
      look_ahead();
    } else {
      entry_ += Keys;
    }
  }

 private:
  /// The load has a whole block's time to land.
  FOVEAL_DEVICE void look_ahead() {
    if (listed_ != nullptr && left_ > 1) next_entry_ = *++listed_;
  }

  BlockEntry entry_ = 0;
  int left_ = 0;
  const BlockEntry* listed_ = nullptr;
  BlockEntry next_entry_ = 0;
};

}  // namespace foveal::cuda
