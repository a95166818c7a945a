// The passes that make a `BlockMask`: plain data, copied into kernels as it is. Several threads may
// share a row or a block, each with its own `Searcher`.
#pragma once

#include "core/faults.hpp"

namespace foveal {

struct BlockMaskProblem {
  enum class Pass {
    list,  ///< From `lists` to `to.blocks`, a row of blocks at a time.
    sort,  ///< From `mask` to `to.blocks`, with `kFirstPartial` for every partial block.
    pack,  ///< From `mask` and `to.blocks` to `to.bits`.
  };

  Device device;
  Pass pass = Pass::list;
  MaskBlocks to;
  int queries = 0;
  /// Of `to.blocks`.
  int shape[4] = {};
  View<4> mask{};
  View<4> lists{};
  View<3> counts{};
  int list_length = 0;

  struct Place {
    int sequence;
    int head;
    int row;
    int column;
  };

  /// What a pass shares out: rows of blocks, or blocks.
  [[nodiscard]] FOVEAL_SHARED int64_t items() const {
    return int64_t{shape[0]} * shape[1] * shape[2] * (pass == Pass::list ? 1 : shape[3]);
  }
  [[nodiscard]] FOVEAL_SHARED Place place_of(int64_t item) const {
    const int columns = pass == Pass::list ? 1 : shape[3];
    const int64_t row = item / columns;
    const int64_t plane = row / shape[2];
    return {static_cast<int>(plane / shape[1]), static_cast<int>(plane % shape[1]),
            static_cast<int>(row % shape[2]), static_cast<int>(item % columns)};
  }

  FOVEAL_SHARED void set(Place at, int entry) const {
    std::byte* address = to.blocks.at(at.sequence, at.head, at.row, at.column);
    if (to.blocks.dtype == DType::i32) return store<int32_t>(address, entry);
    store(address, static_cast<uint8_t>(entry));
  }
  FOVEAL_SHARED void set(Place at, Cover cover) const {
    const int whole = cover == Cover::full ? MaskBlocks::kFull : 0;
    set(at, cover == Cover::partial ? MaskBlocks::kFirstPartial : whole);
  }

  FOVEAL_SHARED void clear_row(Place at, Searcher searcher) const {
    for (at.column = searcher.index; at.column < shape[3]; at.column += searcher.count) set(at, 0);
  }

  /// Calls `visit(block)` on a row's listed blocks. Returns a count or an entry that is out of
  /// range.
  template <class Visit>
  FOVEAL_SHARED Fault for_each_listed(Place at, Searcher searcher, Visit visit) const {
    const int count = counts ? counts.integer(at.sequence, at.head, at.row) : list_length;
    Fault fault =
        Fault{FaultKind::block_count, at.sequence, at.row, count, 0, list_length}.if_out_of_range();
    for (int n = searcher.index; n < clamp(count, 0, list_length); n += searcher.count) {
      const int block = lists.integer(at.sequence, at.head, at.row, n);
      if (is_bad_index(block, shape[3])) {
        fault = {FaultKind::listed_block, at.sequence, at.row, block, -1, shape[3] - 1};
      } else if (block >= 0) {
        visit(Place{at.sequence, at.head, at.row, block});
      }
    }
    return fault;
  }

  [[nodiscard]] FOVEAL_SHARED Cover sort_block(Place at, Searcher searcher) const {
    Cover cover = Cover::nothing;
    for_each_word(at, searcher, [&](int /*query*/, int /*index*/, uint32_t word, int count) {
      if (word != 0) cover = cover | Cover::full;
      if (count > 0 && word != lowest_bits(count)) cover = cover | Cover::hidden;
    });
    return cover;
  }

  FOVEAL_SHARED void pack_block(Place at, Searcher searcher) const {
    const int entry = to.entry(to.blocks.at(at.sequence, at.head, at.row, 0), at.column);
    if (to.cover_of(entry) != Cover::partial) return;
    for_each_word(at, searcher, [&](int query, int index, uint32_t word, int /*count*/) {
      store(to.bits.at(entry - MaskBlocks::kFirstPartial, query, index), word);
    });
  }

 private:
  /// Calls `visit(query in the block, index, word, keys in the word)`. Past the mask there are
  /// none.
  template <class Visit>
  FOVEAL_SHARED void for_each_word(Place at, Searcher searcher, Visit visit) const {
    const int height = to.block_queries.value();
    const int width = to.block_keys.value();
    const int words = ceil_div(width, kWordKeys);
    const int end = clamp(to.keys - at.column * width, 0, width);
    const int rows = pass == Pass::pack ? height : clamp(queries - at.row * height, 0, height);
    for (int64_t n = searcher.index; n < int64_t{rows} * words; n += searcher.count) {
      const auto row = static_cast<int>(n / words);
      const auto index = static_cast<int>(n % words);
      const int query = at.row * height + row;
      const int count = query < queries ? clamp(end - index * kWordKeys, 0, kWordKeys) : 0;
      const int key = at.column * width + index * kWordKeys;
      visit(row, index, count > 0 ? read_word(mask.at(at.sequence, at.head, query, key), count) : 0,
            count);
    }
  }

  [[nodiscard]] FOVEAL_SHARED uint32_t read_word(const std::byte* flags, int count) const {
    const bool has_runs = mask.strides[3] == 1 && reinterpret_cast<uintptr_t>(flags) % 4 == 0;
    uint32_t word = 0;
    int key = 0;
    for (; has_runs && key + 4 <= count; key += 4)
      word |= bits_of(load<uint32_t>(flags + key)) << key;
    for (; key < count; ++key) {
      if (load<uint8_t>(flags + key * mask.strides[3]) != 0) word |= 1U << key;
    }
    return word;
  }
};

}  // namespace foveal
