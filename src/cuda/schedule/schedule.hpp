// How a problem is cut into tiles and dealt to a persistent grid. A tile is some rows, which are
// (query, head) pairs that share a key head, against some blocks of keys.
#pragma once

#include "core/backend.hpp"
#include "cuda/schedule/block_lists.hpp"
#include "cuda/schedule/shared_prefixes.hpp"

namespace foveal::cuda {

/// What a kernel tells the scheduler about itself.
struct TileShape {
  /// A slab is a rectangle of queries by heads, which one group of warps loads and computes.
  int slab_rows = 0;
  int slabs = 0;
  int block_keys = 0;
  /// Blocks start at multiples of this, which divides `block_keys`.
  int key_alignment = 1;
  /// How many thread blocks the device runs at once.
  int workers = 0;
  /// One worker's time for a block of keys, and its further time for each tile.
  double block_seconds = 0;
  double tile_seconds = 0;
  /// The share of the memory's rate that it streams at: all with TMA, less with a thread's copies.
  double memory_share = 0.94;
  /// The most queries in a slab: one, where each query has keys of its own.
  int most_queries = kMaxCount;
  /// How many groups of warps share out a row's channels.
  int channel_parts = 1;
  /// All tiles cost the same, so nothing is planned on the device. Packed queries then have to be
  /// one sequence, and the kernel skips the tiles past its end.
  bool has_equal_tiles = false;
  /// A ragged batch's jobs that are bound by memory are cut so that a worker gets about this many.
  /// More make the last round shorter, and each costs `tile_seconds`.
  int streaming_jobs = 4;
  /// The kernel follows `BlockLists`. Its blocks are then a power of two from 16 to 128 keys.
  bool skips_blocks = false;
  /// The kernel can find its work through `EvenSplit`, which counts a tile as this many more keys.
  bool can_split_evenly = false;
  int even_tile_keys = 64;
  /// The kernel has a form that follows `SharedPrefixes`.
  bool can_share_prefixes = false;
  /// A slab may reach past the last query head, since TMA clips what it loads and stores.
  bool clips_heads = false;
};

struct Tiling {
  Divisor slab_rows;
  int slabs = 0;
  Divisor slab_heads;
  int slab_queries = 0;
  /// The slabs that it takes to cover a head group.
  Divisor slabs_per_group;
  Divisor block_keys;
  Divisor key_alignment;
  /// For `Schedule::sums_in_chunks`: a chunk has this many keys, counted from key 0.
  Divisor chunk_keys;
  /// Key heads whose tiles run together, so that their keys stay in L2.
  Divisor section_heads;
  Divisor kv_heads;
  /// Rows from this query head on do not exist.
  int heads = kMaxCount;

  [[nodiscard]] FOVEAL_SHARED int tile_rows() const { return slabs * slab_rows.value(); }
  [[nodiscard]] FOVEAL_SHARED int used_slab_rows() const {
    return slab_queries * slab_heads.value();
  }
  /// The tiles that cover the rows of one key head.
  [[nodiscard]] FOVEAL_SHARED int row_tiles(int queries) const {
    return ceil_div(ceil_div(queries, slab_queries) * slabs_per_group.value(), slabs);
  }
  [[nodiscard]] FOVEAL_SHARED int first_query(int slab) const {
    return slabs_per_group.quotient(slab) * slab_queries;
  }
  [[nodiscard]] FOVEAL_SHARED int first_head_in_group(int slab) const {
    return slabs_per_group.remainder(slab) * slab_heads.value();
  }
  [[nodiscard]] FOVEAL_SHARED int first_head(int kv_head, int slab) const {
    return kv_head * slabs_per_group.value() * slab_heads.value() + first_head_in_group(slab);
  }
  /// The keys in the windows of a row tile's queries.
  [[nodiscard]] FOVEAL_SHARED KeyRange window(const Problem& p, const Sequence& s,
                                              int row_tile) const {
    return {window_of(p, s, first_query(row_tile * slabs)).lo,
            window_of(p, s, last_query(s, row_tile)).hi};
  }
  [[nodiscard]] FOVEAL_SHARED int last_query(const Sequence& s, int row_tile) const {
    return clamp(first_query((row_tile + 1) * slabs - 1) + slab_queries, 1, s.queries) - 1;
  }
  [[nodiscard]] FOVEAL_SHARED int first_block_key(KeyRange keys) const {
    return keys.lo - key_alignment.remainder(keys.lo);
  }
  [[nodiscard]] FOVEAL_SHARED int blocks(KeyRange keys) const {
    return keys.empty() ? 1 : block_keys.quotient(keys.hi - first_block_key(keys) - 1) + 1;
  }
  [[nodiscard]] FOVEAL_SHARED int chunk_start(int chunk) const {
    return chunk * chunk_keys.value();
  }
  /// The keys in the windows of all of a sequence's queries.
  [[nodiscard]] FOVEAL_SHARED static KeyRange window(const Problem& p, const Sequence& s) {
    return {window_of(p, s, 0).lo, window_of(p, s, s.queries - 1).hi};
  }
  /// The chunks of a batch-invariant sum that `keys` touches, as a range of chunk numbers.
  [[nodiscard]] FOVEAL_SHARED KeyRange chunks(KeyRange keys) const {
    const int first = chunk_keys.quotient(keys.lo);
    return {first, keys.empty() ? first + 1 : chunk_keys.quotient(keys.hi - 1) + 1};
  }
};

/// Unnormalized results over some of a row's keys.
struct Partials {
  float* outputs = nullptr;
  float* stats = nullptr;  ///< Two a row.
  int stride = 0;
  /// Rows for split keys. After them come a tile's rows for each worker, to carry chunks.
  int64_t capacity = 0;
};

/// What a schedule has set aside for a sequence. It may have been made for other lengths, by a low
/// `max_q` or a stale `Step`, so kernels hold it against the sequence as it is (`splits_of`).
struct Allotment {
  /// The queries that it has jobs and partial rows for.
  int queries = 0;
  /// Into how many parts split-KV cuts the keys.
  int splits = 1;
  int64_t first_partial = 0;
};

/// A ragged batch's scheduler metadata, which `balance` writes on the device.
struct Metadata {
  struct Entry {
    int first_job;
    int sequence;
  };
  struct Totals {
    int jobs;
    /// The jobs that are bound by arithmetic and not by memory. They come first.
    int dense_jobs;
  };

  Totals* totals = nullptr;
  Entry* entries = nullptr;         ///< From the costliest jobs to the cheapest.
  Allotment* allotments = nullptr;  ///< By sequence, and after those by group of `SharedPrefixes`.
  /// Whether later calls reuse it. Even an empty sequence then gets jobs, in case it has grown.
  bool is_reused = false;
};

/// What `EvenSplit` needs.
struct EvenShares {
  bool is_used = false;
  Divisor groups;
  /// Shares are counted in units of this many keys.
  Divisor unit_keys;
  /// A tile's own cost, and the smallest share that is worth a partial result.
  int tile_units = 0;
  int least_units = 1;

  /// For how many queries the partial results need room. A piece of a sequence takes
  /// `queries`, and one of a shared prefix `members`.
  [[nodiscard]] int64_t partial_queries(const Problem& p, int queries, int members) const {
    return int64_t{groups.value() + p.batch} * queries +
           int64_t{groups.value() + SharedPrefixes::most_groups(p)} * members;
  }
};

/// A job is one row tile with one split of its keys.
struct Schedule {
  Tiling tiling;
  int workers = 0;
  int streaming_jobs = 0;
  /// For sequences that are split alike. Others have metadata instead, and there nonzero `splits`
  /// overrules it.
  int jobs = 0;
  int row_tiles = 0;
  int splits = 1;
  /// The first sequences are not split: they fill whole rounds of the workers as they are.
  int whole_sequences = 0;
  Metadata metadata{};
  /// Deals jobs of unequal cost. It is back at zero when all are dealt. Null deals them in turn.
  uint32_t* counter = nullptr;
  Partials partials{};
  BlockLists block_lists{};
  /// With these, the attention kernel itself writes `metadata.allotments`, for the join.
  EvenShares even_shares{};
  SharedPrefixes prefixes{};

  /// Whether a block can hold keys that some of the tile's rows must not see.
  bool loads_hidden_keys = false;
  /// Whether a job sums each chunk of its keys by itself, and joins them in order.
  bool sums_in_chunks = false;
  FaultCode* fault_flag = nullptr;
};

/// The queries of the longest sequence that a schedule without metadata has jobs for.
FOVEAL_SHARED int planned_queries(const Problem& p) {
  return p.expected_queries > 1 ? p.expected_queries : 1;
}

/// Whether the values are the keys' first channels.
bool shares_values(const Problem& p);

/// Why the scheduler cannot count this problem's jobs, if it cannot.
Refusal too_many_rows(const Problem& p);

struct Estimate {
  double seconds = 0;
  /// For `Variant::splits`.
  int splits = 1;
};

/// The best split of the keys for a kernel, and the time that it should take.
Estimate estimate(const Problem& p, const TileShape& shape);

/// The values of `Variant::splits` that are worth measuring.
std::vector<int> split_choices(const Problem& p, const TileShape& shape);

size_t schedule_bytes(const Problem& p, const TileShape& shape, int splits);

/// Lays the schedule out in the workspace and queues what has to run before the attention kernel,
/// which takes `workers` blocks. The device must be current.
Schedule begin_schedule(const Problem& p, const TileShape& shape, int splits, std::byte* workspace,
                        const Context& context);

/// Queues what has to run after the attention kernel: joining split keys, zeroing padding rows.
void finish_schedule(const Problem& p, const Schedule& schedule, const Context& context);

/// Queues the pass over the mask or bias. It also zeroes the counter.
void write_block_lists(const Problem& p, const Schedule& schedule, const Context& context);

/// Queues the pass that writes `BlockLists::magnitudes`.
void bound_operands(const Problem& p, const Schedule& schedule, const Context& context);

/// Queues the kernel that writes `schedule.prefixes`.
void find_prefixes(const Problem& p, const Schedule& schedule, const Context& context);

/// Queues the kernel that zeroes the counter and, for a ragged batch, writes the metadata.
void balance(const Problem& p, const Schedule& schedule, const Context& context);

}  // namespace foveal::cuda
