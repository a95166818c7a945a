// How a problem is cut into tasks. A row is one query in one head.
#pragma once

#include <algorithm>

#include "core/sequence.hpp"

namespace foveal::cpu {

/// Keys are taken a tile at a time, and tiles start at multiples of their size.
inline constexpr int kTileKeys = 128;
inline constexpr int kMaxTileKeys = 2 * kTileKeys;
/// The keys in a chunk. Sums restart with each chunk and are then combined, which keeps long
/// sequences accurate. Batch-invariant splits fall on the same boundaries.
inline constexpr int kChunkKeys = 2048;
inline constexpr int kTailPieces = 4;
/// A decoding task of fewer keys does not pay for turning its queries into integers.
inline constexpr int kKeysWorthIntegers = 256;

/// Whether an array holds plain numbers as [channel][token].
inline bool has_adjacent_tokens(const Rows& rows) {
  return is_float(rows.dtype) && !rows.scales && !rows.has_adjacent_channels() &&
         rows.token_stride == stride_bytes(rows.dtype);
}

struct Span {
  int first = 0;
  int count = 0;

  [[nodiscard]] int end() const { return first + count; }
};

/// Some rows of one sequence, over all of their keys or, with split-KV, over one split of them.
struct Task {
  Sequence sequence;
  Span queries;
  Span kv_heads;
  /// Which query heads of each key head's GQA group.
  Span members;
  /// The number of these rows' block, which the tasks of all its splits share.
  int64_t row_block = 0;
  int split = 0;

  [[nodiscard]] int rows_per_head() const { return queries.count * members.count; }
  [[nodiscard]] int rows() const { return rows_per_head() * kv_heads.count; }
};

/// The extents of a full task.
struct Schedule {
  int queries = 1;
  int kv_heads = 1;
  int members = 1;
  int splits = 1;
  /// Whether the splits shrink from the first to the last, so that the threads end together.
  bool tapers = false;
  /// To the same end, this many last row blocks are each cut into `kTailPieces` by their queries.
  int tail_row_blocks = 0;
  /// Whether all heads of the last queries come first, instead of one head's queries after
  /// another's.
  bool is_longest_first = false;
  int tile_keys = kTileKeys;
  /// The 16-bit parts that the scratch has room for in each query, key, probability and value.
  /// Any task may be run in f32, so there are at least 2.
  int halves = 2;

  [[nodiscard]] int rows() const { return queries * members * kv_heads; }
  /// An upper bound from the shapes alone.
  [[nodiscard]] int64_t most_row_blocks(const Problem& p) const;
  [[nodiscard]] int64_t row_blocks_per_query_block(const Problem& p) const;
};

/// Tasks in an order that keeps a head's keys in cache and starts its longest causal rows first.
class TaskList {
 public:
  /// With packed queries, `first_blocks` has room for `batch + 1` entries.
  TaskList(const Problem& p, const Schedule& schedule, int* first_blocks);

  [[nodiscard]] int64_t row_blocks() const { return row_blocks_; }
  [[nodiscard]] int64_t size() const {
    return row_blocks_ * schedule_.splits + tail_row_blocks() * (kTailPieces - 1);
  }
  Task operator[](int64_t index) const;

 private:
  [[nodiscard]] int64_t tail_row_blocks() const {
    return std::min<int64_t>(schedule_.tail_row_blocks, row_blocks_);
  }
  [[nodiscard]] Task whole_task(int64_t index) const;

  const Problem* p_;
  Schedule schedule_;
  const int* first_blocks_;
  int64_t row_blocks_per_query_block_;
  int64_t row_blocks_;
};

}  // namespace foveal::cpu
