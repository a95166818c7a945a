// Where a sequence's tokens are, and which keys each query sees. Every index array is clamped
// here, so that no value in one can lead a kernel outside the arrays.
#pragma once

#include "core/problem.hpp"

namespace foveal {

/// The keys `lo <= j < hi`.
struct KeyRange {
  int lo = 0;
  int hi = 0;

  [[nodiscard]] FOVEAL_SHARED bool empty() const { return hi <= lo; }
  [[nodiscard]] FOVEAL_SHARED int size() const { return empty() ? 0 : hi - lo; }
  [[nodiscard]] FOVEAL_SHARED bool contains(int key) const { return lo <= key && key < hi; }
};

struct Sequence {
  int index = 0;
  int queries = 0;
  int keys = 0;
  /// Offsets along the token axis of packed arrays, else zero.
  int first_query = 0;
  int first_key = 0;
  /// The position of query 0.
  int64_t q_start = 0;
};

FOVEAL_SHARED Sequence sequence_of(const Problem& p, int index) {
  Sequence s{.index = index, .queries = p.max_queries, .keys = p.max_keys};
  if (p.q_offsets) {
    s.first_query = clamp(p.q_offsets.integer(index), 0, p.q.token_count);
    const int end = clamp(p.q_offsets.integer(index + 1), s.first_query, p.q.token_count);
    s.queries = clamp(end - s.first_query, 0, p.max_queries);
  }
  if (p.kv_offsets) {
    s.first_key = clamp(p.kv_offsets.integer(index), 0, p.k.token_count);
    const int end = clamp(p.kv_offsets.integer(index + 1), s.first_key, p.k.token_count);
    s.keys = clamp(end - s.first_key, 0, p.max_keys);
  }
  if (p.kv_lengths) s.keys = clamp(p.kv_lengths.integer(index), 0, s.keys);
  s.q_start = p.has_q_start ? p.q_start : s.keys - s.queries;
  if (p.q_starts) s.q_start = p.q_starts.integer(index);
  return s;
}

/// The first row of a packed q that belongs to no sequence.
FOVEAL_SHARED int first_padding_token(const Problem& p) {
  return p.q_offsets ? clamp(p.q_offsets.integer(p.batch), 0, p.q.token_count) : p.q.token_count;
}

/// Indexes q, out, lse, key_ranges and indices.
FOVEAL_SHARED Slot query_slot(const Problem& p, const Sequence& s, int query) {
  return {p.q_offsets ? 0 : s.index, s.first_query + query};
}

/// Indexes k and v that have no pages.
FOVEAL_SHARED Slot unpaged_slot(const Problem& p, const Sequence& s, int key) {
  return {p.kv_offsets ? 0 : s.index, s.first_key + key};
}

/// Indexes k and v. `key` must be less than `s.keys`.
FOVEAL_SHARED Slot key_slot(const Problem& p, const Sequence& s, int key) {
  if (!p.page_table) return unpaged_slot(p, s, key);
  const int page = p.page_table.integer(s.index, key / p.k.token_count);
  return {clamp(page, 0, p.k.outer_count - 1), key % p.k.token_count};
}

/// The key that an entry of `extra.indices` names, or -1.
FOVEAL_SHARED int extra_key(const Extra& extra, Slot query, int entry) {
  const int key = extra.indices.integer(query.outer, query.token, entry);
  return key >= 0 && key < extra.keys ? key : -1;
}

/// Indexes `extra.k` and `extra.v`.
FOVEAL_SHARED Slot extra_slot(const Extra& extra, const Sequence& s, int key) {
  if (!extra.is_pooled) return {s.index, key};
  return {key / extra.k.token_count, key % extra.k.token_count};
}

/// What the length, causality and the window leave a query. Both ends rise with `query`, so the
/// first and last queries of a tile bound all of its rows.
FOVEAL_SHARED KeyRange window_of(const Problem& p, const Sequence& s, int query) {
  const int64_t position = s.q_start + query;
  return {static_cast<int>(clamp<int64_t>(position - p.before, 0, s.keys)),
          static_cast<int>(clamp<int64_t>(position + p.after + 1, 0, s.keys))};
}

/// The query's window within its `key_ranges`. `mask` and `indices` can only hide more.
FOVEAL_SHARED KeyRange visible_keys(const Problem& p, const Sequence& s, int query) {
  const KeyRange window = window_of(p, s, query);
  if (!p.key_ranges) return window;
  const Slot slot = query_slot(p, s, query);
  const int lo = clamp(p.key_ranges.integer(slot.outer, slot.token, 0), window.lo, window.hi);
  return {lo, clamp(p.key_ranges.integer(slot.outer, slot.token, 1), lo, window.hi)};
}

}  // namespace foveal
