// Block-sparse attention from a mask. One pass sorts each row tile's blocks of keys into hidden,
// partial and full, and lists those that are not hidden.
//
// A bias is faint where it is hugely negative, as padding that is written as a dtype's lowest
// value. That hides nothing. But beside a key whose bias is 0 its weight is exactly 0, unless the
// scores are huge too or something is not finite. So such a bias gets a second set of lists without
// its faint blocks, and a second pass bounds q, k and v to tell whether those may be used.
#pragma once

#include "core/problem.hpp"

namespace foveal::cuda {

/// A row of a boolean mask is packed in groups of this many keys.
inline constexpr int kBitGroupKeys = 128;

/// A bias is faint from here down: f16's lowest value, and -1e9 in wider types.
FOVEAL_SHARED constexpr float faint_bias(DType dtype) {
  return dtype == DType::f16 ? -0x1.fp15F : -0x1p29F;
}

/// The largest magnitudes in the operands, as the bits of q's type.
struct Magnitudes {
  uint32_t q;
  uint32_t k;
  uint32_t v;

  [[nodiscard]] FOVEAL_SHARED bool leave_faint_keys_out(const Problem& p) const {
    const auto number = [&](uint32_t bits) {
      return p.q.dtype == DType::f16 ? from_f16(bits) : from_bf16(bits);
    };
    // Two scores differ by twice the bound, and exp(-gap) is 0 from a gap of about 104 on.
    const float dot = number(q) * number(k) * static_cast<float>(p.d);
    const float score = dot * (p.scale < 0 ? -p.scale : p.scale);
    return dot < 0x1p120F && 2.1F * score < -faint_bias(p.bias.dtype) && number(v) < kInfinity;
  }
};

/// A listed block: its first key, plus `kPartialBlock` if the mask or bias changes a score in it,
/// plus its run: how many full blocks follow it without a gap.
using BlockEntry = int32_t;
inline constexpr BlockEntry kPartialBlock = kMaxCount;
inline constexpr BlockEntry kLongestRun = 15;

FOVEAL_SHARED int key_of(BlockEntry entry) { return entry & ~(kPartialBlock | kLongestRun); }

struct BlockLists {
  /// `blocks` places a list. Null if the kernel takes every block.
  BlockEntry* entries = nullptr;
  /// `blocks + 1` a list: how many entries come before each block.
  int32_t* ranks = nullptr;
  /// A boolean mask in its partial blocks: four words for each row and group of keys.
  uint32_t* bits = nullptr;
  /// Null, or there are twice as many lists: those without faint blocks follow the others.
  Magnitudes* magnitudes = nullptr;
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

/// The array whose blocks are sorted: a mask, or else the bias.
FOVEAL_SHARED const View<4>& sorted_array(const Problem& p) {
  return p.mask ? p.mask : p.block_mask ? p.block_mask.blocks : p.bias;
}

/// Whether a kernel that follows lists reads the mask of a partial block as aligned words.
FOVEAL_SHARED bool has_mask_bits(const Problem& p) {
  return p.mask || (p.block_mask && p.block_mask.block_keys.value() % kWordKeys == 0);
}

/// Whether the pass can serve this problem and is worth its time.
bool has_use_for_block_lists(const Problem& p, int tile_rows, int block_keys);

/// The same for the lists without faint blocks, in a problem that has lists.
bool has_use_for_faint_lists(const Problem& p);

/// The pass's estimated time.
double block_lists_seconds(const Problem& p);

}  // namespace foveal::cuda
