// A tile's steps: the blocks of queries that see a block of keys, or the reverse.
//
// The same gradient bits every time need a fixed order of each sum. A block of dQ takes its terms
// in the order of the keys, so each step knows its turn. Tiles walk the queries from the last to
// the first: under causality all then start at the same place, and each follows the one before.
#pragma once

#include "cuda/backward/shown.cuh"

namespace foveal::cuda::backward {

struct Tile {
  Sequence sequence;
  int head;
  int chunk;
  int part;
  /// Its first key or query. Past the sequence's last there is nothing to do.
  int first_token;
  /// Its number among the tiles of its part.
  int index;
};

/// `Reverses` deals each stream's last tile first.
template <bool Reverses = false>
FOVEAL_DEVICE Tile tile_of(const Job& job, int ticket) {
  const Deal& deal = job.deal;
  const int chunk = ticket % deal.chunks;
  const int place = ticket / deal.chunks / deal.parts;
  const int first_stream = place / (deal.section * deal.tiles_per_stream) * deal.section;
  const int members = min(deal.section, deal.streams - first_stream);
  const int within = place - first_stream * deal.tiles_per_stream;
  const int stream = first_stream + within % members;
  const int along = Reverses ? deal.tiles_per_stream - 1 - within / members : within / members;
  const int block = stream / deal.heads * deal.tiles_per_stream + along;
  const int sequence = deal.blocks.sequence_at(block, job.problem.batch);
  const int own_block = block - deal.blocks.first_of(sequence);
  return {.sequence = sequence_of(job.problem, sequence),
          .head = stream % deal.heads,
          .chunk = chunk,
          .part = ticket / deal.chunks % deal.parts,
          .first_token = own_block < 0 ? kMaxCount : own_block * deal.blocks.size,
          .index = place * deal.chunks + chunk};
}

/// One block of scores.
struct Step {
  int head;
  int first_query;
  int first_key;
  /// Of its first query in the arrays by head and row.
  int row;
  /// How many blocks of keys add to its dQ before it.
  int turn;
  bool is_last_turn;
  /// Whether some of its scores are hidden.
  bool is_partial;
  bool is_coarse;
  bool ends_tile;
};

/// What a block of queries sees, from the summaries of its spans.
template <int Queries, int Keys>
class Sight {
 public:
  /// `row` is that of the sequence's first query in any head.
  FOVEAL_DEVICE Sight(const Job& job, const Sequence& s, int row, int head, int first_query)
      : map_(job.tile_map),
        has_mask_(job.problem.mask || job.problem.block_mask),
        spans_(min(Queries / kSpanQueries, ceil_div(s.queries - first_query, kSpanQueries))) {
    const int first_span = (row + first_query) / kSpanQueries;
    FOVEAL_UNROLL
    for (int n = 0; n < Queries / kSpanQueries; ++n) {
      const int span = first_span + min(n, spans_ - 1);
      const SpanKeys keys = job.span_keys[span];
      any_ = {min(any_.lo, keys.any.lo), max(any_.hi, keys.any.hi)};
      all_ = {max(all_.lo, keys.all.lo), min(all_.hi, keys.all.hi)};
      if (job.scores != Scores::plain || job.is_careful)
        is_coarse_ |= job.is_coarse[head * job.spans() + span] != 0;
    }
    if (map_) words_ = map_.of(s.index, head, first_query / kSpanQueries);
    if (map_.spans == 1) spans_ = 1;
  }

  /// The blocks of keys between the first and last that it may see.
  FOVEAL_DEVICE KeyRange blocks() const {
    return any_.empty() ? KeyRange{} : KeyRange{any_.lo / Keys, ceil_div(any_.hi, Keys)};
  }
  FOVEAL_DEVICE bool is_coarse() const { return is_coarse_; }

  FOVEAL_DEVICE bool sees_all_of(int block) const {
    if (block * Keys < all_.lo || (block + 1) * Keys > all_.hi) return false;
    if (!map_) return !has_mask_;
    constexpr uint32_t kOwn = (1U << kColumns) - 1;
    const int column = block * kColumns;
    return (word(column / 32).all >> column % 32 & kOwn) == kOwn;
  }

  /// How many blocks it sees from `first` up to `end`.
  FOVEAL_DEVICE int count_seen(int first, int end) const {
    const KeyRange within{max(first, blocks().lo), min(end, blocks().hi)};
    if (!map_ || within.empty()) return within.size();
    const KeyRange columns{within.lo * kColumns, within.hi * kColumns};
    int count = 0;
#pragma unroll 1
    for (int index = columns.lo / 32; index * 32 < columns.hi; ++index) {
      uint32_t any = word(index).any & range_bits(columns, index * 32);
      if (kColumns == 2) any = (any | any >> 1) & 0x55555555U;
      count += __popc(any);
    }
    return count;
  }

 private:
  static constexpr int kColumns = Keys / kColumnKeys;
  static_assert(kColumns == 1 || kColumns == 2);

  FOVEAL_DEVICE Columns word(int index) const {
    Columns joined{0, ~0U};
#pragma unroll 1
    for (int n = 0; n < spans_; ++n) {
      const Columns of_span = words_[n * map_.words_per_span + index];
      joined = {joined.any | of_span.any, joined.all & of_span.all};
    }
    return joined;
  }

  const TileMap& map_;
  bool has_mask_;
  int spans_;
  const Columns* words_ = nullptr;
  KeyRange any_{kMaxCount, 0};
  KeyRange all_{0, kMaxCount};
  bool is_coarse_ = false;
};

/// The queries whose windows hold some of `keys`.
FOVEAL_DEVICE KeyRange queries_seeing(const Problem& p, const Sequence& s, KeyRange keys) {
  if (keys.lo >= s.keys) return {};
  const auto query_at = [&](int64_t position) {
    return static_cast<int>(clamp<int64_t>(position - s.q_start, 0, s.queries));
  };
  return {query_at(keys.lo - p.after), query_at(min(keys.hi, s.keys) + p.before)};
}

/// What the rows of a kernel's fragments are, which is also what its tiles own.
enum class Axis { queries, keys };

/// A warp takes it together, and its lanes examine 32 candidates at a time:
///
///     for (Walk<...> walk(job, tile); walk;) use(walk.take());
///
/// A tile that nothing meets has one blank step, and so writes its zeros like any other result.
template <Axis Own, int Queries, int Keys>
class Walk {
 public:
  FOVEAL_DEVICE Walk(const Job& job, const Tile& tile)
      : job_(job), tile_(tile), first_row_(job.first_row(tile.sequence)) {
    if constexpr (Own == Axis::keys) {
      const KeyRange blocks = query_blocks();
      // A block of queries stays with one part in all tiles.
      const int parts = job.deal.parts;
      const int skipped = ceil_div(max(blocks.lo - tile.part, 0), parts);
      const int end = ceil_div(max(blocks.hi - tile.part, 0), parts);
      start_ = (end - 1) * parts + tile.part;
      candidates_ = blocks.empty() ? 0 : (end - skipped) * job.problem.group();
    } else {
      const KeyRange blocks =
          Sight<Queries, Keys>(job, tile.sequence, first_row_, tile.head, tile.first_token)
              .blocks();
      start_ = blocks.lo;
      candidates_ = blocks.size();
    }
    find_more();
    if (found_ != 0) return;
    found_ = 1;
    block_ = kBlank;
    head_ = Own == Axis::keys ? tile.head * job.problem.group() : tile.head;
    facts_ = kLastTurn | kPartial;
  }

  FOVEAL_DEVICE explicit operator bool() const { return found_ != 0; }

  FOVEAL_DEVICE Step take() {
    const int lane = __ffs(static_cast<int>(found_)) - 1;
    const int block = __shfl_sync(kWholeWarp, block_, lane);
    const int head = __shfl_sync(kWholeWarp, head_, lane);
    const int facts = __shfl_sync(kWholeWarp, facts_, lane);
    found_ &= found_ - 1;
    find_more();

    const Sequence& s = tile_.sequence;
    int first_query = tile_.first_token;
    int first_key = tile_.first_token;
    if constexpr (Own == Axis::keys) {
      first_query = block == kBlank ? round_up(s.queries, Queries) : block * Queries;
    } else {
      first_key = block == kBlank ? round_up(s.keys, Keys) : block * Keys;
    }
    return {.head = head,
            .first_query = first_query,
            .first_key = first_key,
            .row = head * job_.rows + (block == kBlank ? 0 : first_row_ + first_query),
            .turn = facts / kTurn,
            .is_last_turn = (facts & kLastTurn) != 0,
            .is_partial = (facts & kPartial) != 0,
            .is_coarse = (facts & kCoarse) != 0,
            .ends_tile = found_ == 0};
  }

 private:
  static constexpr int kBlank = -1;
  // A step's facts in one word.
  static constexpr int kLastTurn = 1;
  static constexpr int kPartial = 2;
  static constexpr int kCoarse = 4;
  static constexpr int kTurn = 8;

  /// From the first to the last that may see the tile's keys. Under `key_ranges` one quick scan
  /// spares every head the search through other documents.
  FOVEAL_DEVICE KeyRange query_blocks() const {
    const Sequence& s = tile_.sequence;
    const KeyRange queries =
        queries_seeing(job_.problem, s, {tile_.first_token, tile_.first_token + Keys});
    if (queries.empty()) return {};
    const KeyRange blocks{queries.lo / Queries, ceil_div(queries.hi, Queries)};
    if (!job_.problem.key_ranges) return blocks;
    KeyRange found{kMaxCount, 0};
#pragma unroll 4
    for (int block = blocks.lo + lane_index(); block < blocks.hi; block += kWarpSize) {
      const Sight<Queries, Keys> sight(job_, s, first_row_, 0, block * Queries);
      if (sight.blocks().contains(tile_.first_token / Keys))
        found = {min(found.lo, block), block + 1};
    }
    return {__reduce_min_sync(kWholeWarp, found.lo), __reduce_max_sync(kWholeWarp, found.hi)};
  }

  FOVEAL_DEVICE void find_more() {
#pragma unroll 1
    for (; found_ == 0 && examined_ < candidates_; examined_ += kWarpSize) {
      const int candidate = examined_ + lane_index();
      found_ = __ballot_sync(kWholeWarp, candidate < candidates_ && examine(candidate));
    }
  }

  FOVEAL_DEVICE bool examine(int candidate) {
    constexpr bool kOwnsKeys = Own == Axis::keys;
    const int group = job_.problem.group();
    block_ = kOwnsKeys ? start_ - candidate / group * job_.deal.parts : start_ + candidate;
    head_ = kOwnsKeys ? tile_.head * group + candidate % group : tile_.head;
    const int key_block = kOwnsKeys ? tile_.first_token / Keys : block_;
    const Sight<Queries, Keys> sight(job_, tile_.sequence, first_row_, head_,
                                     kOwnsKeys ? block_ * Queries : tile_.first_token);
    if (sight.count_seen(key_block, key_block + 1) == 0) return false;
    facts_ = (sight.sees_all_of(key_block) ? 0 : kPartial) | (sight.is_coarse() ? kCoarse : 0);
    if constexpr (kOwnsKeys) {
      facts_ |= sight.count_seen(0, key_block) * kTurn;
      facts_ |= sight.count_seen(key_block + 1, kMaxCount) == 0 ? kLastTurn : 0;
    }
    return true;
  }

  const Job& job_;
  const Tile& tile_;
  int first_row_;
  /// The first candidate's block.
  int start_;
  int candidates_;
  int examined_ = 0;
  /// The lanes that hold steps not yet taken, and the lane's own.
  uint32_t found_ = 0;
  int block_ = 0;
  int head_ = 0;
  int facts_ = 0;
};

}  // namespace foveal::cuda::backward
