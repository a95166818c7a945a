// How a kernel finds two tokens that share a slot, at any size and with no scratch memory. The
// call's writes are cut into chunks. A thread block hashes one chunk by page in its shared memory,
// and looks up a slice of all the pages or slots that the call uses. A decoding step has one chunk.
#pragma once

#include "core/cache_problem.hpp"

namespace foveal {

/// The thread blocks of a search: `slices` for each chunk.
struct OverlapGrid {
  /// The writes in a chunk, and the buckets of its table. It is a power of two.
  int chunk_size = 0;
  int slices = 0;
  int blocks = 0;

  /// A write has four words, a link to the next in its bucket, and a bucket.
  static constexpr int kBytesPerWrite = 24;
  static constexpr int kLargestChunk = 256;

  [[nodiscard]] int table_bytes() const { return chunk_size * kBytesPerWrite; }
};

/// For `writes` new tokens or destinations, which are compared with `lists` of up to `entries`.
OverlapGrid overlap_grid(int64_t writes, int lists, int entries);

/// It has no blocks for a dense cache under `kv_lengths`, where tokens cannot meet.
OverlapGrid overlap_grid(const AppendProblem& p);

}  // namespace foveal
