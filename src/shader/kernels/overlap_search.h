// The search of core/overlap_search.hpp for new tokens that land on others.
#pragma once

#include "shader/kernels/faults.h"
#include "shader/kernels/places.h"

namespace kernels {

/// A use of a page. In a list of slots, each counts as a page of one slot.
struct Claim {
  /// Negative for none.
  int page;
  /// The first slot that is written. In a lookup, the last that is in use.
  int slot;
  /// Who uses it: a sequence and the entry of its page table, or a token and 0.
  int owner;
  int entry;
};

/// A hash table of one chunk's writes, with a linked list for each bucket.
struct WriteTable {
  enum Field { kPage, kSlot, kOwner, kEntry, kLink, kBucket };

  Shared memory;
  int size;

  FOVEAL_INLINE Shared word(Field field, int n) const { return memory + 4 * (field * size + n); }
  FOVEAL_INLINE int get(Field field, int n) const { return load<int>(word(field, n)); }

  /// Fibonacci hashing, since pages often come at a stride.
  FOVEAL_INLINE int bucket_of(int page) const {
    return int(uint(page) * 0x9E3779B1U >> 24) & (size - 1);
  }

  FOVEAL_INLINE void insert(int n, Claim write) const {
    if (write.page < 0) return;
    store(word(kPage, n), write.page);
    store(word(kSlot, n), write.slot);
    store(word(kOwner, n), write.owner);
    store(word(kEntry, n), write.entry);
    Shared bucket = word(kBucket, bucket_of(write.page));
    FOVEAL_ACCESS(bucket, 4, true);
    store(word(kLink, n),
          atomic_exchange_explicit(reinterpret_cast<threadgroup atomic_uint*>(bucket), uint(n),
                                   memory_order_relaxed));
  }

  /// The owner of another's write to the slots that `used` covers, or -1.
  FOVEAL_INLINE int overwriter_of(Claim used) const {
    for (int n = get(kBucket, bucket_of(used.page)); n >= 0; n = get(kLink, n)) {
      if (get(kPage, n) != used.page || get(kSlot, n) > used.slot) continue;
      if (get(kOwner, n) != used.owner || get(kEntry, n) != used.entry) return get(kOwner, n);
    }
    return -1;
  }
};

FOVEAL_INLINE Claim write_of(const constant Append& p, int token) {
  const constant Rows& keys = p.operands[0].from;
  if (token >= keys.outer_count * keys.token_count) return {-1, 0, 0, 0};
  const Slot source = slot_numbered(keys, token);
  if (p.slots.data != nullptr) return {token_integer(p.slots, source), 0, token, 0};
  const TokenPlace place = place_of(p, source);
  const Slot to = destination_of(p, source, place);
  // A sequence's first new token in a page stands for the rest.
  const bool is_first = to.token == 0 || place.position == integer(p.kv_lengths, place.sequence);
  return {is_first ? to.outer : -1, to.token, place.sequence,
          int(place.position) / p.operands[0].to.token_count};
}

/// Later chunks look for the slots of those before them in turn.
FOVEAL_INLINE void find_repeated_slot(const constant Append& p, WriteTable table, int end,
                                      int slice, Thread t) {
  for (int token = slice * t.count + t.index; token < end; token += p.search_slices * t.count) {
    const int owner = table.overwriter_of(write_of(p, token));
    if (owner >= 0) report(p.fault_word, Fault::append_repeated_slot, owner);
  }
}

/// Warps of 32 threads share out the sequences, and several warps a long one.
FOVEAL_INLINE void find_shared_slot(const constant Append& p, WriteTable table, int slice,
                                    Thread t) {
  const int page_size = p.operands[0].to.token_count;
  const int warps = p.search_slices * t.count / 32;
  const int threads_each = max(warps / p.batch, 1) * 32;
  const int searcher = slice * t.count + t.index;
  for (int sequence = searcher / threads_each; sequence < p.batch; sequence += warps) {
    const int keys = clamp(new_length(p, sequence), 0, p.capacity);
    for (int entry = searcher % threads_each; entry < ceil_div(keys, page_size);
         entry += threads_each) {
      const int owner = table.overwriter_of(
          {integer(p.page_table, sequence, entry), keys - 1 - entry * page_size, sequence, entry});
      if (owner >= 0) report(p.fault_word, Fault::append_repeated_page, owner);
    }
  }
}

/// `group` counts from the search's first threadgroup.
FOVEAL_INLINE void search_for_overlaps(const constant Append& p, int group, Thread t) {
  const WriteTable table = {t.memory, p.search_chunk};
  const int first = group / p.search_slices * table.size;
  for (int n = t.index; n < table.size; n += t.count) store(table.word(WriteTable::kBucket, n), -1);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int n = t.index; n < table.size; n += t.count) table.insert(n, write_of(p, first + n));
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (p.slots.data != nullptr) {
    find_repeated_slot(p, table, first + table.size, group % p.search_slices, t);
  } else {
    find_shared_slot(p, table, group % p.search_slices, t);
  }
}

}  // namespace kernels
