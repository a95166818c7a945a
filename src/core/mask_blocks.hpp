// A `BlockMask` as kernels read it. No number in its arrays can lead outside them.
#pragma once

#include "core/divisor.hpp"
#include "core/rows.hpp"

namespace foveal {

/// What a mask shows of some scores, as bits, so that `|` gives that of several parts.
enum class Cover : uint32_t { nothing = 0, full = 1, hidden = 2, partial = full | hidden };

FOVEAL_SHARED Cover operator|(Cover a, Cover b) {
  return static_cast<Cover>(static_cast<uint32_t>(a) | static_cast<uint32_t>(b));
}

/// The keys in a word of `bits`.
inline constexpr int kWordKeys = 32;

/// A word with its lowest `count` bits set, from 1 to 32.
FOVEAL_SHARED uint32_t lowest_bits(int count) { return ~0U >> (kWordKeys - count); }

/// The top bit of each byte that is not zero.
FOVEAL_SHARED uint32_t nonzero_bytes(uint32_t word) {
  return (((word & 0x7F7F7F7FU) + 0x7F7F7F7FU) | word) & 0x80808080U;
}

/// Four flags of a dense mask as four bits. The product gathers the bytes' top bits.
FOVEAL_SHARED uint32_t bits_of(uint32_t flags) { return nonzero_bytes(flags) * 0x00204081U >> 28; }

/// Queries must be among the problem's, and keys too unless a function says otherwise.
struct MaskBlocks {
  static constexpr int kFull = 1;
  static constexpr int kFirstPartial = 2;

  View<4> blocks;  ///< [sequence, head / block_heads, query / block_queries, key / block_keys].
  View<3> bits;    ///< [partial block, query in the block, word].
  Divisor block_heads;
  Divisor block_queries;
  Divisor block_keys;
  int partial_blocks = 0;
  int keys = 0;

  FOVEAL_SHARED explicit operator bool() const { return blocks.present; }

  /// The row of `blocks` that a query is in.
  [[nodiscard]] FOVEAL_SHARED const std::byte* row_of(int sequence, int head, int query) const {
    return blocks.at(sequence, block_heads.quotient(head), block_queries.quotient(query), 0);
  }
  [[nodiscard]] FOVEAL_SHARED int entry(const std::byte* row, int block) const {
    const std::byte* at = row + block * blocks.strides[3];
    return blocks.dtype == DType::i32 ? load<int32_t>(at) : load<uint8_t>(at) != 0 ? kFull : 0;
  }
  [[nodiscard]] FOVEAL_SHARED Cover cover_of(int entry) const {
    if (static_cast<uint32_t>(entry) - kFirstPartial < static_cast<uint32_t>(partial_blocks))
      return Cover::partial;
    return entry == kFull ? Cover::full : Cover::hidden;
  }
  /// A query's `index`th word in the block that has this entry.
  [[nodiscard]] FOVEAL_SHARED uint32_t word(int entry, int query, int index) const {
    if (cover_of(entry) != Cover::partial) return entry == kFull ? ~0U : 0;
    return bits.integer(entry - kFirstPartial, block_queries.remainder(query), index);
  }

  [[nodiscard]] FOVEAL_SHARED bool shows(int sequence, int head, int query, int key) const {
    const int place = block_keys.remainder(key);
    const int found = entry(row_of(sequence, head, query), block_keys.quotient(key));
    return (word(found, query, place / kWordKeys) >> place % kWordKeys & 1) != 0;
  }

  /// `shows` for 32 keys, the first in the lowest bit. Bits past the last key may be either.
  [[nodiscard]] FOVEAL_SHARED uint32_t shown_from(int sequence, int head, int query,
                                                  int first_key) const {
    const std::byte* row = row_of(sequence, head, query);
    uint32_t shown = 0;
    for (int done = 0; done < kWordKeys && first_key + done < keys;) {
      const int place = block_keys.remainder(first_key + done);
      const int found = entry(row, block_keys.quotient(first_key + done));
      const int run = clamp(block_keys.value() - place, 1, kWordKeys - place % kWordKeys);
      shown |= (word(found, query, place / kWordKeys) >> place % kWordKeys & lowest_bits(run))
               << done;
      done += run;
    }
    return shown;
  }

  /// Classes the tile from `first_query` to `last_query` by `first_key` to `last_key`. It goes by
  /// the blocks alone, so a tile that touches a partial block is partial.
  [[nodiscard]] FOVEAL_SHARED Cover cover(int sequence, int head, int first_query, int last_query,
                                          int first_key, int last_key) const {
    const std::byte* row = row_of(sequence, head, first_query);
    Cover all = Cover::nothing;
    for (int rows = block_queries.quotient(last_query) - block_queries.quotient(first_query);
         rows >= 0 && all != Cover::partial; --rows) {
      for (int block = block_keys.quotient(first_key); block <= block_keys.quotient(last_key);
           ++block) {
        all = all | cover_of(entry(row + rows * blocks.strides[2], block));
      }
    }
    return all;
  }
};

}  // namespace foveal
