// Looks for the faults of core/faults.hpp in the index arrays of attention or of `append`. A
// workgroup takes one sequence, and its threads share the entries of its page table and lists.
#if APPENDS
#include overlap_search
#else
#include tiles
#end

const NO_FAULT = 0u;

fn is_outside(x: i32, least: i32, most: i32) -> bool { return x < least || x > most; }

fn has_bad_offsets(offsets: Array, sequence: i32, tokens: i32, starts_at_zero: bool) -> bool {
  let start = integer(offsets, entry(sequence));
  if (is_outside(start, 0, select(tokens, 0, starts_at_zero && sequence == 0))) { return true; }
  return sequence < p.batch && is_outside(integer(offsets, entry(sequence + 1)), start, tokens);
}

fn packed_length(offsets: Array, sequence: i32) -> i32 {
  return integer(offsets, entry(sequence + 1)) - integer(offsets, entry(sequence));
}

// Among the entries that hold the keys x <= key < y.
fn has_bad_page(sequence: i32, keys: vec2i, thread: i32) -> bool {
  if (p.page_table.bank == 0u || keys.x >= keys.y) { return false; }
  var is_bad = false;
  for (var n = keys.x / p.key_tokens + thread; n <= (keys.y - 1) / p.key_tokens; n += THREADS) {
    is_bad |= is_outside(integer(p.page_table, vec4(sequence, n, 0, 0)), 0, p.page_count - 1);
  }
  return is_bad;
}

#if APPENDS
fn find_fault(sequence: i32, slice: i32, thread: i32) -> u32 {
  var added = p.query_tokens;
  if (p.q_offsets.bank != 0u) {
    if (has_bad_offsets(p.q_offsets, sequence, added, true)) { return APPEND_OFFSETS; }
    added = packed_length(p.q_offsets, sequence);
  }
  let held = integer(p.kv_lengths, entry(sequence));
  if (is_outside(held, 0, p.capacity - added)) { return APPEND_CAPACITY; }
  if (added > 0 && held + added > p.positions) { return APPEND_ROTARY; }
  if (has_bad_page(sequence, vec2(held, held + added), thread)) { return APPEND_PAGE; }
  return NO_FAULT;
}
#else
fn find_length_fault(sequence: i32) -> u32 {
  if (p.q_offsets.bank != 0u) {
    if (has_bad_offsets(p.q_offsets, sequence, p.query_tokens, true)) { return Q_OFFSETS; }
    // An empty batch has its one offset and nothing else.
    if (p.batch == 0) { return NO_FAULT; }
    if (packed_length(p.q_offsets, sequence) > p.max_queries) { return QUERIES_PAST_MASK; }
  }
  var capacity = p.max_keys;
  if (p.kv_offsets.bank != 0u) {
    if (has_bad_offsets(p.kv_offsets, sequence, p.key_tokens, false)) { return KV_OFFSETS; }
    capacity = packed_length(p.kv_offsets, sequence);
    if (capacity > p.max_keys) { return KEYS_PAST_MASK; }
  }
  if (p.kv_lengths.bank != 0u && is_outside(integer(p.kv_lengths, entry(sequence)), 0, capacity)) {
    return KV_LENGTHS;
  }
  return NO_FAULT;
}

fn has_bad_index(indices: Array, slot: Slot, count: i32, keys: i32, thread: i32) -> bool {
  var is_bad = false;
  for (var n = thread; n < count; n += THREADS) {
    is_bad |= is_outside(integer(indices, vec4(slot, n, 0)), -1, keys - 1);
  }
  return is_bad;
}

// The slices of a sequence take its queries in turn.
fn find_fault(sequence: i32, slice: i32, thread: i32) -> u32 {
  let kind = find_length_fault(sequence);
  if (kind != NO_FAULT || p.batch == 0) { return kind; }
  var t: Tile;
  t.sequence = sequence;
  t = in_sequence(t);
  if (t.queries.x == t.queries.y) { return NO_FAULT; }
  let followed = vec2(key_at(t, t.queries.x, p.window_start), t.length);
  if (slice == 0 && has_bad_page(sequence, followed, thread)) { return PAGE_TABLE; }
  if (p.index_count + p.extra_count == 0) { return NO_FAULT; }
  for (var query = t.queries.x + slice; query < t.queries.y; query += i32(p.slices)) {
    let slot = t.first_query + Slot(0, query);
    if (has_bad_index(p.indices, slot, p.index_count, t.length, thread)) { return INDICES; }
    if (has_bad_index(p.extra_indices, slot, p.extra_count, p.extra_keys, thread)) {
      return EXTRA_INDICES;
    }
  }
  return NO_FAULT;
}
#end

// The greatest complement of a code is that of the first sequence, which the host would name.
fn report(kind: u32, sequence: i32) {
  if (kind != NO_FAULT) { atomicMax(&out_data[0], ~((u32(sequence) << KIND_BITS) | kind)); }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let n = workgroup_number(id);
  if (n >= p.workgroups) { return; }
#if APPENDS
  if (i32(n) >= p.batch) {
    let writer = find_overwriter(i32(n) - p.batch, i32(thread));
    if (writer >= 0) { report(APPEND_REPEATED_PAGE, writer); }
    return;
  }
#end
  let sequence = p.first_sequence + i32(n / p.slices);
  report(find_fault(sequence, i32(n % p.slices), i32(thread)), sequence);
}
