// Values that the contract forbids, most of them in index arrays. The host looks for them before a
// call on its own memory. A device's kernels look as they run, and leave a code that a later call
// raises.
#pragma once

#include "core/cache_problem.hpp"
#include "core/sequence.hpp"

namespace foveal {

enum class FaultKind : uint32_t {
  none,
  q_offsets,
  kv_offsets,
  queries_past_mask,  ///< A packed sequence has more queries than the bias or mask has rows.
  keys_past_mask,
  kv_lengths,
  page_table,
  indices,
  extra_indices,
  listed_block,
  block_count,
  append_offsets,
  append_capacity,
  append_page,
  append_rotary,
  append_repeated_page,
  // From here on a fault has the number of a token or an entry, in place of a sequence.
  append_slot,
  append_repeated_slot,
  append_position,
  append_q_position,
  append_key_range,
  append_value_range,
  quantize_range,
  unusable_scale,
  move_source,
  move_destination,
  move_repeated_destination,
};

/// A fault's kind in the low bits and its sequence in the rest. It is one word, so that a kernel
/// reports it with one store and racing reports cannot mix. Zero is no fault.
using FaultCode = uint32_t;
inline constexpr int kFaultKindBits = 5;

struct Fault {
  FaultKind kind = FaultKind::none;
  int sequence = 0;
  /// Where in its array the value stands, or for listed keys the query that lists it.
  int entry = 0;
  int value = 0;
  /// The values that would have been right.
  int least = 0;
  int most = 0;

  FOVEAL_SHARED explicit operator bool() const { return kind != FaultKind::none; }
  [[nodiscard]] FOVEAL_SHARED FaultCode code() const {
    return static_cast<uint32_t>(sequence) << kFaultKindBits | static_cast<uint32_t>(kind);
  }
  /// This fault if its value is out of range, else none.
  [[nodiscard]] FOVEAL_SHARED Fault if_out_of_range() const {
    return value < least || value > most ? *this : Fault{};
  }
};

/// One of several threads that search a sequence together: it takes every `count`th entry.
struct Searcher {
  int index = 0;
  int count = 1;
};

/// Packed queries start at row 0, and packed keys anywhere.
FOVEAL_SHARED Fault find_offsets_fault(FaultKind kind, const View<1>& offsets, int sequence,
                                       int tokens) {
  const int start = offsets.integer(sequence);
  const int latest_start = sequence == 0 && kind != FaultKind::kv_offsets ? 0 : tokens;
  if (const Fault f = Fault{kind, sequence, sequence, start, 0, latest_start}.if_out_of_range()) {
    return f;
  }
  const int end = offsets.integer(sequence + 1);
  return Fault{kind, sequence, sequence + 1, end, start, tokens}.if_out_of_range();
}

/// Among the entries that hold `keys`, of which there is at least one.
FOVEAL_SHARED Fault find_page_fault(FaultKind kind, const View<2>& table, const Rows& pool,
                                    int sequence, KeyRange keys, Searcher searcher) {
  const int last = (keys.hi - 1) / pool.token_count;
  Fault first;
  // No early exit, so that a GPU has many of these loads in flight.
  for (int entry = keys.lo / pool.token_count + searcher.index; entry <= last;
       entry += searcher.count) {
    const Fault page{
        kind, sequence, entry, table.integer(sequence, entry), 0, pool.outer_count - 1};
    if (!first) first = page.if_out_of_range();
  }
  return first;
}

/// In a sequence's offsets and length, and in the pages that its queries can follow. Entries past
/// the length or wholly before the window may hold anything.
FOVEAL_SHARED Fault find_layout_fault(const Problem& p, int index, Searcher searcher = {}) {
  using Kind = FaultKind;
  const auto packed_length = [&](const View<1>& offsets) {
    return offsets.integer(index + 1) - offsets.integer(index);
  };
  if (p.q_offsets) {
    if (const Fault f = find_offsets_fault(Kind::q_offsets, p.q_offsets, index, p.q.token_count)) {
      return f;
    }
    const Fault f{Kind::queries_past_mask,    index, index,
                  packed_length(p.q_offsets), 0,     p.max_queries};
    if (f.if_out_of_range()) return f;
  }
  int room = p.max_keys;
  if (p.kv_offsets) {
    if (const Fault f =
            find_offsets_fault(Kind::kv_offsets, p.kv_offsets, index, p.k.token_count)) {
      return f;
    }
    room = packed_length(p.kv_offsets);
    if (room > p.max_keys) return {Kind::keys_past_mask, index, index, room, 0, p.max_keys};
  }
  if (p.kv_lengths) {
    const Fault f{Kind::kv_lengths, index, index, p.kv_lengths.integer(index), 0, room};
    if (f.if_out_of_range()) return f;
  }
  if (!p.page_table) return {};
  const Sequence s = sequence_of(p, index);
  const KeyRange followed{window_of(p, s, 0).lo, s.keys};
  if (s.queries == 0 || followed.empty()) return {};
  return find_page_fault(Kind::page_table, p.page_table, p.k, index, followed, searcher);
}

/// Whether an entry of `indices` or `extra.indices` is neither one of `keys` keys nor the padding
/// -1.
FOVEAL_SHARED bool is_bad_index(int key, int keys) { return key < -1 || key >= keys; }

/// In the keys that one query lists.
FOVEAL_SHARED Fault find_listed_fault(const Problem& p, const Sequence& s, int query,
                                      Searcher searcher = {}) {
  const Slot slot = query_slot(p, s, query);
  const auto search = [&](FaultKind kind, const View<3>& indices, int count, int keys) {
    Fault first;
    for (int n = searcher.index; n < count; n += searcher.count) {
      const int key = indices.integer(slot.outer, slot.token, n);
      if (!first && is_bad_index(key, keys)) first = {kind, s.index, query, key, -1, keys - 1};
    }
    return first;
  };
  if (const Fault f = search(FaultKind::indices, p.indices, p.index_count, s.keys)) return f;
  return search(FaultKind::extra_indices, p.extra.indices, p.extra.index_count, p.extra.keys);
}

/// In what one sequence of an `append` needs: room, pages and rows of the rotary table.
FOVEAL_SHARED Fault find_append_fault(const AppendProblem& p, int index, Searcher searcher = {}) {
  using Kind = FaultKind;
  if (p.q_offsets) {
    const int tokens = p.k.from.token_count;
    if (const Fault f = find_offsets_fault(Kind::append_offsets, p.q_offsets, index, tokens)) {
      return f;
    }
  }
  const int added = new_tokens(p, p.k.from, index);
  const int length = p.kv_lengths.integer(index);
  if (length < 0 || length > p.capacity - added) {
    return {Kind::append_capacity, index, added, length, 0, p.capacity};
  }
  // The keys and queries whose positions follow from the length.
  const int queries = p.q.channels == 0 || p.q_positions ? 0 : new_tokens(p, p.q.from, index);
  const int turned = p.positions || queries > added ? queries : added;
  if (p.rotation.cos && turned > 0 && turned > p.rotation.positions - length) {
    const auto needed = static_cast<int>(clamp<int64_t>(int64_t{length} + turned, 0, INT32_MAX));
    return {Kind::append_rotary, index, index, needed, 0, p.rotation.positions};
  }
  if (added == 0 || !p.page_table) return {};
  return find_page_fault(Kind::append_page, p.page_table, p.k.to, index, {length, length + added},
                         searcher);
}

/// In the given position of the token numbered `index` in `rows`. Padding may have any.
FOVEAL_SHARED Fault find_position_fault(FaultKind kind, const AppendProblem& p, const Rows& rows,
                                        const View<2>& given, int index) {
  if (!given || index >= slot_count(rows)) return {};
  const Slot source = slot_numbered(rows, index);
  const int position = given.saturated(source.outer, source.token);
  const Fault f{kind, index, index, position, 0, p.rotation.positions - 1};
  return is_padding(p, source) ? Fault{} : f.if_out_of_range();
}

FOVEAL_SHARED int given_slot(const AppendProblem& p, int index) {
  const Slot source = slot_numbered(p.k.from, index);
  return p.slots.saturated(source.outer, source.token);
}

/// In the slot and positions of one of `p.listed_tokens()`.
FOVEAL_SHARED Fault find_token_fault(const AppendProblem& p, int index) {
  using Kind = FaultKind;
  if (p.slots) {
    const Fault f{Kind::append_slot, index, index, given_slot(p, index), -1, p.capacity - 1};
    if (f.if_out_of_range()) return f;
  }
  if (const Fault f = find_position_fault(Kind::append_position, p, p.k.from, p.positions, index)) {
    return f;
  }
  return find_position_fault(Kind::append_q_position, p, p.q.from, p.q_positions, index);
}

}  // namespace foveal
