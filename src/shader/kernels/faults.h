// The search of core/faults.hpp for values in index arrays that the contract forbids.
#pragma once

#include "shader/kernels/places.h"

namespace kernels {

/// `word` is in memory that the host reads. Racing reports replace each other whole.
FOVEAL_INLINE void report(Address word, Fault fault, int sequence) {
  if (fault != Fault::none) store(word, uint(sequence) << kFaultBits | uint(fault));
}

/// An empty batch has its one offset, and no end for sequence 0.
FOVEAL_INLINE bool has_bad_offsets(const constant Array& offsets, int sequence, int batch,
                                   int tokens, bool starts_at_zero) {
  const int start = integer(offsets, sequence);
  if (is_outside(start, 0, starts_at_zero && sequence == 0 ? 0 : tokens)) return true;
  return sequence < batch && is_outside(integer(offsets, sequence + 1), start, tokens);
}

FOVEAL_INLINE int packed_length(const constant Array& offsets, int sequence) {
  return integer(offsets, sequence + 1) - integer(offsets, sequence);
}

/// Among the entries that hold `keys`. The threads share them.
FOVEAL_INLINE bool has_bad_page(const constant Array& table, const constant Rows& pool,
                                int sequence, KeyRange keys, Thread t) {
  if (table.data == nullptr || keys.lo >= keys.hi) return false;
  const int last = (keys.hi - 1) / pool.token_count;
  bool is_bad = false;
  for (int n = keys.lo / pool.token_count + t.index; n <= last; n += t.count) {
    is_bad |= is_outside(integer(table, sequence, n), 0, pool.outer_count - 1);
  }
  return is_bad;
}

FOVEAL_INLINE bool has_bad_index(const constant Segment& segment, Slot query, int keys, Thread t) {
  bool is_bad = false;
  for (int n = t.index; n < segment.index_count; n += t.count) {
    is_bad |= is_outside(load<int>(at(segment.indices, query, n)), -1, keys - 1);
  }
  return is_bad;
}

FOVEAL_INLINE Fault find_length_fault(const constant Attention& a, Features f, int sequence) {
  if (has(f, Option::q_offsets)) {
    if (has_bad_offsets(a.q_offsets, sequence, a.batch, a.q.token_count, true)) {
      return Fault::q_offsets;
    }
    if (a.batch == 0) return Fault::none;
    if (packed_length(a.q_offsets, sequence) > a.max_queries) return Fault::queries_past_mask;
  }
  int capacity = a.max_keys;
  if (has(f, Option::kv_offsets)) {
    if (has_bad_offsets(a.kv_offsets, sequence, a.batch, a.segments[0].k.token_count, false)) {
      return Fault::kv_offsets;
    }
    capacity = packed_length(a.kv_offsets, sequence);
    if (capacity > a.max_keys) return Fault::keys_past_mask;
  }
  const bool is_bad =
      has(f, Option::kv_lengths) && is_outside(integer(a.kv_lengths, sequence), 0, capacity);
  return is_bad ? Fault::kv_lengths : Fault::none;
}

/// The slices of a sequence take its queries in turn.
FOVEAL_INLINE Fault find_fault(const constant Attention& a, Features f, int sequence, int slice,
                               Thread t) {
  const Fault in_lengths = find_length_fault(a, f, sequence);
  if (in_lengths != Fault::none || a.batch == 0) return in_lengths;
  const Sequence s = sequence_of(a, f, sequence);
  const KeyRange followed = {window_of(a, s, 0).lo, s.queries > 0 && slice == 0 ? s.keys : 0};
  if (has_bad_page(a.page_table, a.segments[0].k, sequence, followed, t)) return Fault::page_table;
  for (int query = slice; lists_keys(f) && query < s.queries; query += a.slices) {
    const Slot slot = query_slot(f, s, query);
    if (has_bad_index(a.segments[0], slot, s.keys, t)) return Fault::indices;
    if (has_bad_index(a.segments[1], slot, a.extra_keys, t)) return Fault::extra_indices;
  }
  return Fault::none;
}

/// The grid is [sequence, slice].
FOVEAL_INLINE void find_faults(const constant Attention& a, Features f, Thread t) {
  const int sequence = t.group / a.slices;
  report(a.fault_word, find_fault(a, f, sequence, t.group % a.slices, t), sequence);
}

FOVEAL_INLINE Fault find_fault(const constant Append& p, int sequence, Thread t) {
  int added = p.operands[0].from.token_count;
  if (p.q_offsets.data != nullptr) {
    if (has_bad_offsets(p.q_offsets, sequence, p.batch, added, true)) return Fault::append_offsets;
    added = packed_length(p.q_offsets, sequence);
  }
  const int held = integer(p.kv_lengths, sequence);
  if (is_outside(held, 0, p.capacity - added)) return Fault::append_capacity;
  // The keys and queries whose positions follow from the length.
  int queries = p.q_offsets.data != nullptr ? added : p.operands[2].from.token_count;
  if (p.operands[2].channels == 0 || p.q_positions.data != nullptr) queries = 0;
  const int turned = p.positions.data != nullptr ? queries : max(added, queries);
  if (turned > 0 && p.rotation.pairs > 0 && turned > p.rotation.positions - held) {
    return Fault::append_rotary;
  }
  const bool is_bad =
      has_bad_page(p.page_table, p.operands[0].to, sequence, {held, held + added}, t);
  return is_bad ? Fault::append_page : Fault::none;
}

FOVEAL_INLINE bool has_bad_position(const constant Append& p, const constant Rows& rows,
                                    const constant Array& given, int index) {
  if (given.data == nullptr || index >= int64_t(rows.outer_count) * rows.token_count) return false;
  const Slot source = slot_numbered(rows, index);
  return is_outside(token_integer(given, source), 0, p.rotation.positions - 1) &&
         !is_padding_token(p, source);
}

/// In the slot and positions of one of `p.listed_tokens`.
FOVEAL_INLINE Fault find_token_fault(const constant Append& p, int index) {
  const constant Rows& keys = p.operands[0].from;
  if (p.slots.data != nullptr) {
    const int slot = token_integer(p.slots, slot_numbered(keys, index));
    if (is_outside(slot, -1, p.capacity - 1)) return Fault::append_slot;
  }
  if (has_bad_position(p, keys, p.positions, index)) return Fault::append_position;
  return has_bad_position(p, p.operands[2].from, p.q_positions, index) ? Fault::append_q_position
                                                                       : Fault::none;
}

}  // namespace kernels
