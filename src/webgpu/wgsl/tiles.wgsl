// Which rows and keys a workgroup has. As in core/sequence.hpp, every index array is clamped here.
#include arrays

// The rows of one sequence and key head, as (query, head of the GQA group), and under split-KV one
// split of their keys. All of it is the same throughout a workgroup.
struct Tile {
  sequence: i32,
  kv_head: i32,
  first_row: i32,
  // Counts tiles alone, whatever their splits and slices.
  index: u32,
  split: u32,
  // A kernel's own division of the tile, such as into channels.
  slice: u32,
  // The queries of this dispatch: x <= query < y.
  queries: vec2i,
  // The slots of query 0 and key 0.
  first_query: Slot,
  first_key: Slot,
  // The position of query 0, without the call's own `q_start`.
  start: i32,
  length: i32,
  // The keys that any row may see, and those of them in this split.
  reach: vec2i,
  keys: vec2i,
  is_empty: bool,
}

struct Row {
  // -1 past the end of the tile.
  query: i32,
  head: i32,
  keys: vec2i,
  // What the keys' bias adds to each dot product.
  shift: f32,
}

fn within(x: i32, low: i32, high: i32) -> i32 { return max(min(x, high), low); }

fn intersection(a: vec2i, b: vec2i) -> vec2i {
  let low = max(a.x, b.x);
  return vec2(low, max(min(a.y, b.y), low));
}

// start + query + offset within the keys. The sum is taken in 64 bits.
fn key_at(t: Tile, query: i32, offset: vec2u) -> i32 {
  let first = offset.x + bitcast<u32>(t.start);
  let low = first + u32(query);
  let high = bitcast<i32>(offset.y) + (t.start >> 31u) + i32(first < offset.x) + i32(low < first);
  return select(select(i32(min(low, u32(t.length))), t.length, high > 0), 0, high < 0);
}

fn window_of(t: Tile, first_query: i32, last_query: i32) -> vec2i {
  let window = vec2(key_at(t, first_query, p.window_start), key_at(t, last_query, p.window_end));
  return intersection(window, p.bound_keys - t.first_key.y);
}

fn visible_keys(t: Tile, query: i32) -> vec2i {
  let window = window_of(t, query, query);
  if (p.key_ranges.bank == 0u) { return window; }
  let slot = t.first_query + Slot(0, query);
  let low = within(integer(p.key_ranges, vec4(slot, 0, 0)), window.x, window.y);
  return vec2(low, within(integer(p.key_ranges, vec4(slot, 1, 0)), low, window.y));
}

// The tokens of a packed sequence. The one after the last sequence is the padding.
fn packed_tokens(offsets: Array, sequence: i32, count: i32) -> vec2i {
  let first = within(integer(offsets, entry(sequence)), 0, count);
  if (sequence == p.batch) { return vec2(first, count); }
  return vec2(first, within(integer(offsets, entry(sequence + 1)), first, count));
}

fn in_sequence(placed: Tile) -> Tile {
  var t = placed;
  var queries = p.max_queries;
  t.length = p.max_keys;
  t.first_query = Slot(t.sequence, 0);
  t.first_key = Slot(t.sequence, 0);
  if (p.q_offsets.bank != 0u) {
    let tokens = packed_tokens(p.q_offsets, t.sequence, p.query_tokens);
    t.first_query = Slot(0, tokens.x);
    queries = min(tokens.y - tokens.x, queries);
  }
  if (p.kv_offsets.bank != 0u) {
    let tokens = packed_tokens(p.kv_offsets, t.sequence, p.key_tokens);
    t.first_key = Slot(0, tokens.x);
    t.length = min(tokens.y - tokens.x, t.length);
  }
  if (p.kv_lengths.bank != 0u) {
    t.length = within(integer(p.kv_lengths, entry(t.sequence)), 0, t.length);
  }
  t.start = select(t.length - queries, 0, p.has_q_start != 0u);
  if (p.q_starts.bank != 0u) { t.start = integer(p.q_starts, entry(t.sequence)); }
  t.queries = intersection(intersection(vec2(0, queries), p.bound_queries),
                           p.bound_tokens - t.first_query.y);
  return t;
}

fn reach_of(t: Tile) -> vec2i {
  let first = t.queries.x + t.first_row / p.gqa_heads;
  let last = min(t.queries.x + (t.first_row + p.tile_rows - 1) / p.gqa_heads, t.queries.y - 1);
  if (p.key_ranges.bank == 0u) { return window_of(t, first, last); }
  var reach = vec2(t.length, 0);
  for (var query = first; query <= last; query++) {
    let keys = visible_keys(t, query);
    if (keys.x < keys.y) { reach = vec2(min(reach.x, keys.x), max(reach.y, keys.y)); }
  }
  return vec2(reach.x, max(reach.x, reach.y));
}

// A split's share of a range: a fixed stretch of keys, or an equal number of whole steps.
fn share_of(range: vec2i, split: u32) -> vec2i {
  var first = 0;
  var size = p.split_keys;
  if (size == 0) {
    first = range.x / p.step_keys * p.step_keys;
    let round = p.step_keys * i32(p.splits);
    size = (range.y - first + round - 1) / round * p.step_keys;
  }
  return intersection(range, first + size * (i32(split) + vec2(0, 1)));
}

// The tiles of a packed batch follow its tokens. Each sequence may end in a partial tile, and is
// given room for one.
fn first_packed_tile(sequence: i32) -> u32 {
  let token = within(integer(p.q_offsets, entry(sequence)), p.bound_tokens.x, p.bound_tokens.y);
  return u32((token - p.bound_tokens.x) * p.gqa_heads / p.tile_rows + sequence - p.first_sequence);
}

// The sequence of a key head's `n`th tile, and the tile's number within that sequence. Under
// causality a sequence's last tiles have the most keys, so they start first.
fn place_tile(n: u32) -> vec2i {
  let tile = p.tiles - 1u - n % p.tiles;
  var sequence = p.first_sequence;
  if (p.packs_tiles == 0u) { return vec2(sequence + i32(n / p.tiles), i32(tile)); }
  for (var end = p.end_sequence; end - sequence > 1;) {
    let middle = sequence + (end - sequence) / 2;
    if (first_packed_tile(middle) <= tile) { sequence = middle; } else { end = middle; }
  }
  return vec2(sequence, i32(tile - first_packed_tile(sequence)));
}

fn tile_of(id: vec3u) -> Tile {
  var n = workgroup_number(id);
  var t: Tile;
  t.is_empty = true;
  if (n >= p.workgroups) { return t; }
  t.slice = n % p.slices;
  n /= p.slices;
  let head = n % p.kv_heads;
  n /= p.kv_heads;
  t.split = n % p.splits;
  n /= p.splits;
  t.index = n * p.kv_heads + head;
  t.kv_head = p.first_kv_head + i32(head);
  let place = place_tile(n);
  if (place.y < 0) { return t; }
  t.sequence = place.x;
  t.first_row = place.y * p.tile_rows;
  t = in_sequence(t);
  t.is_empty = t.first_row / p.gqa_heads >= t.queries.y - t.queries.x;
  if (t.is_empty) { return t; }
  t.reach = reach_of(t);
  t.keys = share_of(t.reach, t.split);
  return t;
}

// A tile's row with its query and head, but as yet no keys.
fn place_of(t: Tile, index: u32) -> Row {
  let row = t.first_row + i32(index);
  let query = t.queries.x + row / p.gqa_heads;
  let head = t.kv_head * p.heads_per_kv_head + p.first_member + row % p.gqa_heads;
  return Row(select(-1, query, query < t.queries.y), head, vec2(0, 0), 0.0);
}

fn query_slot(t: Tile, row: Row) -> Slot {
  return select(NOWHERE, t.first_query + Slot(0, row.query), row.query >= 0);
}

// Steps of `size` keys start at multiples of it, so a row meets the same ones in any tile.
fn first_step(keys: vec2i, size: i32) -> i32 {
  return select(keys.y, keys.x / size * size, keys.x < keys.y);
}

// NOWHERE for a key outside `keys`, or in a page that this dispatch has not bound.
fn key_slot(t: Tile, keys: vec2i, key: i32) -> Slot {
  if (key < keys.x || key >= keys.y) { return NOWHERE; }
  if (p.page_table.bank == 0u) { return t.first_key + Slot(0, key); }
  let listed = i32(u32(key) / u32(p.key_tokens));
  let page = within(integer(p.page_table, vec4(t.sequence, listed, 0, 0)), 0, p.page_count - 1);
  return select(NOWHERE, Slot(page, key - listed * p.key_tokens),
                page >= p.bound_pages.x && page < p.bound_pages.y);
}
