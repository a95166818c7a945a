// The search of core/overlap_search.hpp for new tokens that land on others.
#include places

// A use of a page by an entry of a sequence's table. `slot` is the first that is written, or in a
// lookup the last that is in use.
struct Claim { page: i32, slot: i32, sequence: i32, entry: i32 }

// A hash table of one chunk's writes. A link or a bucket holds a write's index, or -1.
var<workgroup> writes: array<Claim, CHUNK>;
var<workgroup> links: array<i32, CHUNK>;
var<workgroup> buckets: array<atomic<i32>, CHUNK>;

// Fibonacci hashing, since pages often come at a stride.
fn bucket_of(page: i32) -> u32 { return ((bitcast<u32>(page) * 0x9E3779B1u) >> 24u) % CHUNK; }

fn insert(n: i32, token: i32) {
  if (token >= p.new_tokens) { return; }
  let place = place_of(Slot(token / p.query_tokens, token % p.query_tokens));
  if (place.position < 0) { return; }
  let slot = place.position % p.key_tokens;
  // A sequence's first new token in a page stands for the rest.
  if (slot > 0 && place.position > integer(p.kv_lengths, entry(place.sequence))) { return; }
  let listed = place.position / p.key_tokens;
  let page = integer(p.page_table, vec4(place.sequence, listed, 0, 0));
  if (page < 0 || page >= p.page_count) { return; }
  writes[n] = Claim(page, slot, place.sequence, listed);
  links[n] = atomicExchange(&buckets[bucket_of(page)], n);
}

// The sequence of another entry's write to the slots that `used` covers, or -1.
fn overwriter_of(used: Claim) -> i32 {
  for (var n = atomicLoad(&buckets[bucket_of(used.page)]); n >= 0; n = links[n]) {
    let other = writes[n];
    let is_own = other.sequence == used.sequence && other.entry == used.entry;
    if (other.page == used.page && other.slot <= used.slot && !is_own) { return other.sequence; }
  }
  return -1;
}

// A sequence that writes over a token, or -1. `group` counts from the search's first workgroup.
fn find_overwriter(group: i32, thread: i32) -> i32 {
  for (var n = thread; n < CHUNK; n += THREADS) { atomicStore(&buckets[n], -1); }
  workgroupBarrier();
  for (var n = thread; n < CHUNK; n += THREADS) { insert(n, group / p.search_slices * CHUNK + n); }
  workgroupBarrier();
  // Warps of 32 threads share out the sequences, and several warps a long one.
  let warps = p.search_slices * THREADS / 32;
  let threads_each = max(warps / p.batch, 1) * 32;
  let searcher = group % p.search_slices * THREADS + thread;
  for (var sequence = searcher / threads_each; sequence < p.batch; sequence += warps) {
    var added = p.query_tokens;
    if (p.q_offsets.bank != 0u) { added = packed_length(p.q_offsets, sequence); }
    let keys = clamp(integer(p.kv_lengths, entry(sequence)) + added, 0, p.capacity);
    let entries = (keys + p.key_tokens - 1) / p.key_tokens;
    for (var n = searcher % threads_each; n < entries; n += threads_each) {
      let page = integer(p.page_table, vec4(sequence, n, 0, 0));
      let writer = overwriter_of(Claim(page, keys - 1 - n * p.key_tokens, sequence, n));
      if (writer >= 0) { return writer; }
    }
  }
  return -1;
}
