// The structure of a dense mask or bias, which one pass finds before the tasks start. Each of its
// rows is read once, however many heads and sequences share it, and is kept as a few bits a cell.
#pragma once

#include "core/arena.hpp"
#include "cpu/schedule.hpp"

namespace foveal {
class ThreadPool;
}

namespace foveal::cpu {

/// The keys in a cell. A chunk has a cell for each bit of a word.
inline constexpr int kCellKeys = kChunkKeys / 64;
inline constexpr uint64_t kAllCells = ~uint64_t{0};

/// A bias up to this is faint, as is padding written as -1e4 or as a dtype's lowest value. Unlike
/// -inf it hides nothing, but beside a key that is not faint its weight is usually exactly 0.
inline constexpr float kFaintBias = -4096;

/// The cells that hold some keys of one chunk.
inline uint64_t cells_of(KeyRange keys) {
  if (keys.empty()) return 0;
  const auto cell = [](unsigned key) { return key % kChunkKeys / kCellKeys; };
  return (kAllCells << cell(keys.lo)) & (kAllCells >> (63 - cell(keys.hi - 1)));
}

/// One chunk of one row. The defaults suit any entries.
struct Cells {
  /// Those with an entry that is true, or is not -inf.
  uint64_t shown = kAllCells;
  /// Those with an entry that is neither hidden nor faint.
  uint64_t strong = kAllCells;
  /// Those whose entries are all true, or all 0.
  uint64_t full = 0;
};

/// [sequence][head][query][chunk], with an extent of 1 where the array is broadcast.
class MaskMap {
 public:
  MaskMap() = default;
  /// `term` is the mask or the bias. The map is absent where it could not pay.
  MaskMap(const Problem& p, const View<4>& term, Arena& arena);

  explicit operator bool() const { return chunks_ > 0; }
  [[nodiscard]] int chunks() const { return chunks_; }
  [[nodiscard]] int extent(int axis) const { return extents_[axis]; }
  [[nodiscard]] Cells* row(int sequence, int head, int query) const {
    return cells_ + sequence * strides_[0] + head * strides_[1] + query * strides_[2];
  }

 private:
  Cells* cells_ = nullptr;
  int chunks_ = 0;
  int extents_[3] = {};
  int64_t strides_[3] = {};
};

struct MaskMaps {
  MaskMap mask;
  MaskMap bias;
  /// Whether a faint key has a weight of exactly 0 in each row that sees a strong one.
  bool skips_faint = false;
  /// Whether tasks follow the problem's block mask, which needs no pass.
  bool has_blocks = false;

  MaskMaps() = default;
  MaskMaps(const Problem& p, Arena& arena);

  explicit operator bool() const { return mask || bias || has_blocks; }
};

/// Finds the cells of a block mask in one chunk, for one row after another.
class BlockCells {
 public:
  /// `keys` are in one chunk, and not empty.
  BlockCells(const MaskBlocks& mask, int sequence, KeyRange keys)
      : mask_(mask), sequence_(sequence), keys_(keys) {}

  Cells of_row(int head, int query);

 private:
  void read_blocks();

  const MaskBlocks& mask_;
  int sequence_;
  KeyRange keys_;
  /// The last row of blocks, and the cells that touch its full, hidden and partial ones.
  const std::byte* row_ = nullptr;
  uint64_t full_ = 0;
  uint64_t hidden_ = 0;
  uint64_t partial_ = 0;
};

/// Fills the maps on up to `threads` threads, and drops one that would spare no work.
void fill_maps(const Problem& p, MaskMaps& maps, ThreadPool& pool, int threads);

}  // namespace foveal::cpu
