// What the kernels of one backward pass share: the problem, and the arrays in its workspace.
#pragma once

#include "core/backward.hpp"
#include "core/faults.hpp"
#include "core/sequence.hpp"

namespace foveal::cuda::backward {

/// Queries are summarized in spans of this many, and a mask's keys in columns of this many. Every
/// kernel's tiles are whole spans by whole columns.
inline constexpr int kSpanQueries = 32;
inline constexpr int kColumnKeys = 64;

/// The keys that any query of a span sees, and those that all of them see, whatever masks say.
struct alignas(16) SpanKeys {
  KeyRange any;
  KeyRange all;
};

/// A bit for each of 32 columns: whether a span's mask shows any of it, and whether all of it.
struct alignas(8) Columns {
  uint32_t any;
  uint32_t all;
};

/// What the mask, the block mask or else the -inf of a bias leaves of each span.
struct TileMap {
  Columns* words = nullptr;
  /// Each is 1 where the mask is broadcast.
  int sequences = 1;
  int heads = 1;
  int spans = 1;
  int words_per_span = 0;
  /// The query heads that share each of `heads`.
  int group = 1;

  FOVEAL_SHARED explicit operator bool() const { return words_per_span > 0; }
  [[nodiscard]] FOVEAL_SHARED int64_t size() const {
    return int64_t{sequences} * heads * spans * words_per_span;
  }
  [[nodiscard]] FOVEAL_SHARED Columns* of(int sequence, int head, int span) const {
    const int64_t plane = int64_t{sequences == 1 ? 0 : sequence} * heads + head / group;
    return words + (plane * spans + (spans == 1 ? 0 : span)) * words_per_span;
  }
};

/// The last of `count` numbers that `holds` for, if it holds up to some point. Else 0.
template <class Holds>
FOVEAL_SHARED int last_where(int count, Holds holds) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (holds(middle) ? low : high) = middle;
  }
  return low;
}

/// An axis of tokens in blocks, numbered through the whole batch. Every sequence starts a block, so
/// the numbers of a packed batch have gaps.
struct Blocks {
  View<1> offsets;
  int size = 1;
  int per_sequence = 0;  ///< Of a dense batch.
  int count = 0;

  Blocks() = default;
  Blocks(const Problem& p, const View<1>& packing, const Rows& rows, int tokens)
      : offsets(packing),
        size(tokens),
        per_sequence(ceil_div(rows.token_count, tokens)),
        count(packing && p.batch > 0 ? rows.token_count / tokens + p.batch
                                     : p.batch * per_sequence) {}

  [[nodiscard]] FOVEAL_SHARED int first_of(int sequence) const {
    return offsets ? offsets.integer(sequence) / size + sequence : sequence * per_sequence;
  }
  /// The last sequence that starts no later than a block.
  [[nodiscard]] FOVEAL_SHARED int sequence_at(int block, int batch) const {
    if (!offsets) return block / per_sequence;
    return last_where(batch, [&](int sequence) { return first_of(sequence) <= block; });
  }
};

/// The order in which a kernel's thread blocks draw their tiles. A tile only ever waits for tiles
/// with earlier tickets, and so cannot deadlock.
///
/// A stream is the tiles of one head (and one sequence, unless they are packed), which read the
/// same rows. The streams of a section take turns: that sets a stream's tiles far enough apart not
/// to wait for each other, and near enough to meet in L2.
struct Deal {
  Blocks blocks;
  int heads = 0;
  int streams = 0;
  int tiles_per_stream = 0;
  int section = 1;
  /// The runs of channels that separate tiles compute.
  int chunks = 1;
  /// The tiles that share a block of keys, each with every `parts`th block of queries.
  int parts = 1;

  int* next_ticket = nullptr;
  /// How many tiles have added to each block of `Job::query_sums`, and of `key_sums`.
  int* query_turns = nullptr;
  int* key_turns = nullptr;
  float* key_sums = nullptr;

  [[nodiscard]] FOVEAL_SHARED int tickets() const {
    return streams * tiles_per_stream * parts * chunks;
  }
};

/// What a kernel does to the dot products: only scale them, add a 16-bit bias that TMA brings, or
/// apply any of the options. Every kind applies masks.
enum class Scores { plain, biased, general };

struct Flags {
  /// An index array is out of range. That has been reported, and nothing is computed.
  int has_bad_layout;
  /// The careful run is needed. As a rule a gradient came out not finite, perhaps only because 0
  /// met a hidden NaN in a product.
  int is_spoiled;
};

struct Job {
  BackwardProblem problem;

  /// The rows of each head. A blank block comes first, and blank rows fill each sequence's last.
  Blocks query_blocks;
  int rows = 0;
  /// By head and row: P = exp2((S - max) log2(e) - log2_sum), and dS = P (dP - delta). A blank
  /// row's P is 0. `maxes` are 0 outside the spans that `is_coarse` marks.
  float* log2_sums = nullptr;
  float* deltas = nullptr;
  float* maxes = nullptr;
  /// By head and span.
  uint8_t* is_coarse = nullptr;
  float* sink_terms = nullptr;

  SpanKeys* span_keys = nullptr;
  TileMap tile_map;
  /// dQ in f32 between its first and last block of keys, in the order of the kernel's registers.
  float* query_sums = nullptr;

  Flags* flags = nullptr;
  FaultCode* fault_flag = nullptr;
  /// Every deal's tickets and turns, which start at zero.
  int* counters = nullptr;
  int64_t counter_count = 0;

  /// Those of the main kernel.
  Scores scores = Scores::general;
  Deal deal;
  /// For the second run, which does nothing unless the first was spoiled.
  bool is_careful = false;

  [[nodiscard]] FOVEAL_SHARED int first_row(const Sequence& s) const {
    return (query_blocks.first_of(s.index) + 1) * query_blocks.size;
  }
  /// The sequence that a row past the blank block belongs to, or follows.
  [[nodiscard]] FOVEAL_SHARED Sequence sequence_at(int row) const {
    return sequence_of(problem,
                       query_blocks.sequence_at(row / query_blocks.size - 1, problem.batch));
  }
  /// The kernels for plain scores know no `maxes`, and leave a call with coarse rows to the careful
  /// run. So there a row is coarse only once the rounding of its `lse` reaches that of bf16.
  [[nodiscard]] FOVEAL_SHARED bool is_coarse_row(float lse) const {
    return is_coarse_lse(scores == Scores::plain ? lse / 64 : lse, problem.q.dtype);
  }
  [[nodiscard]] FOVEAL_SHARED int spans() const { return rows / kSpanQueries; }
};

}  // namespace foveal::cuda::backward
