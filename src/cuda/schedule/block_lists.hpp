// Block-sparse attention from a dense mask. One pass sorts each row tile's blocks of keys into
// hidden, partial and full, and lists those that are not hidden.
#pragma once

#include "core/problem.hpp"

namespace foveal::cuda {

/// A row of a boolean mask is packed in groups of this many keys.
inline constexpr int kBitGroupKeys = 128;

/// A listed block: its first key, plus `kPartialBlock` if the mask or bias changes a score in it.
using BlockEntry = int32_t;
inline constexpr BlockEntry kPartialBlock = kMaxCount;

struct BlockLists {
  /// `blocks` places a list. Null if the kernel takes every block.
  BlockEntry* entries = nullptr;
  /// `blocks + 1` a list: how many entries come before each block.
  int32_t* ranks = nullptr;
  /// A boolean mask in its partial blocks: four words for each row and group of keys. Word `n` has
  /// the keys that lane `n` of a quad holds in a `Fragment`, in that order.
  uint32_t* bits = nullptr;
  int blocks = 0;
  int bit_groups = 0;
  /// The mask's extents. Each is 1 where the mask is broadcast, so tiles share their lists.
  int sequences = 1;
  int kv_heads = 1;
  int heads = 1;
  int row_tiles = 1;
  int queries = 1;

  FOVEAL_SHARED explicit operator bool() const { return entries != nullptr; }

  [[nodiscard]] FOVEAL_SHARED int lists() const { return sequences * kv_heads * row_tiles; }
  [[nodiscard]] FOVEAL_SHARED int list_of(int sequence, int kv_head, int row_tile) const {
    return index(index(index(0, sequence, sequences), kv_head, kv_heads), row_tile, row_tiles);
  }
  /// Where a row's words start in `bits`.
  [[nodiscard]] FOVEAL_SHARED int first_word(int sequence, int head, int query) const {
    return index(index(index(0, sequence, sequences), head, heads), query, queries) * bit_groups *
           4;
  }

 private:
  FOVEAL_SHARED static int index(int outer, int inner, int extent) {
    return extent == 1 ? outer : outer * extent + inner;
  }
};

/// The array whose blocks are sorted: the boolean mask, or else the bias.
FOVEAL_SHARED const View<4>& sorted_array(const Problem& p) { return p.mask ? p.mask : p.bias; }

/// Whether the pass can serve this problem and is worth its time.
bool has_use_for_block_lists(const Problem& p);

/// The pass's estimated time.
double block_lists_seconds(const Problem& p);

}  // namespace foveal::cuda
