// What the host knows of a problem's tiles, for its estimates and for its schedule.
#pragma once

#include "cuda/schedule/schedule.hpp"

namespace foveal::cuda {

/// Tensor cores round their sums toward zero. Over more keys than this, values of one sign would
/// lose more to that than f16's own rounding.
inline constexpr int kLongestSumKeys = 32768;

/// The larger of two times, which still prefers slack in the smaller.
double soft_max(double one, double other);

int64_t bytes_per_key(const Problem& p);

/// For `Schedule::loads_hidden_keys`.
bool loads_hidden_keys(const Problem& p);

/// What the host can guess of a sequence.
Sequence typical_sequence(const Problem& p);

Tiling tiling_of(const Problem& p, const TileShape& shape);

/// Whether the device can decide on splits and order, from lengths that only it may know.
bool has_use_for_metadata(const Problem& p, const TileShape& shape);

/// Whether it can do without that by splitting each sequence alike, whatever its length.
bool can_split_statically(const Problem& p, const TileShape& shape);

/// Whether `Variant::splits` of zero is an `EvenSplit`, and not metadata from `balance`.
bool can_split_evenly(const Problem& p, const TileShape& shape);

/// Whether it is a paged batch of single tokens that see their keys from the first on.
bool may_have_prefixes(const Problem& p);

/// Whether a balanced or even schedule in a `Step` looks for `SharedPrefixes`.
bool can_share_prefixes(const Problem& p, const TileShape& shape);

/// Sizes the allotments and partial results of `schedule.even_shares`. Up to `members` sequences
/// may read a prefix together, if that is not zero.
void lay_out_even_split(const Problem& p, Schedule& schedule, int members, Arena& arena);

/// Gives a schedule without metadata the prefixes of the context's step, if that has room. Returns
/// whether this call has queued their search.
bool find_prefixes_once(const Problem& p, Schedule& schedule, const Context& context);

/// The workers of a static split: a multiple of a sequence's jobs, so that each round shares out
/// whole sequences.
int static_split_workers(const Problem& p, const TileShape& shape, int splits);

/// The tiles of a problem before its keys are split.
struct TileStats {
  int64_t tiles = 0;
  int most_blocks = 1;
  double mean_blocks = 0;
  /// The first sequences, which fill rounds of the workers without being split, and their tiles.
  int whole_sequences = 0;
  int64_t whole_tiles = 0;

  TileStats(const Problem& p, const TileShape& shape);

  [[nodiscard]] bool is_even() const { return mean_blocks > 0.9 * most_blocks; }
  [[nodiscard]] int64_t jobs(int splits) const {
    return whole_tiles + (tiles - whole_tiles) * splits;
  }
};

}  // namespace foveal::cuda
