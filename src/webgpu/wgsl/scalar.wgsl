// One row a workgroup, with every option. Each thread scores one key. Then the threads are groups
// of `lanes`, one lane an octet of the output, and the groups take those keys in turn.
#include join

var<workgroup> room: array<vec4f, 3 * THREADS>;
var<workgroup> query: array<Octet, 128>;
var<workgroup> key_scores: array<f32, THREADS>;
var<workgroup> slots: array<Slot, THREADS>;

fn extra_slot(t: Tile, row: Row, listed: i32) -> Slot {
  let key = integer(p.extra_indices, vec4(query_slot(t, row), listed, 0));
  if (key < 0 || key >= p.extra_keys) { return NOWHERE; }
  if (p.extra_is_pooled == 0u) { return Slot(t.sequence, key); }
  return Slot(key / p.extra_k.token_count, key % p.extra_k.token_count);
}

fn read_key(t: Tile, slot: Slot, octet: u32, is_extra: bool) -> Octet {
#if EXTRA
  if (is_extra) { return any_octet(IN_SIDE, p.extra_k, slot, t.kv_head, octet); }
#end
  return read_k(t, slot, octet);
}

fn read_value(t: Tile, slot: Slot, octet: u32, is_extra: bool) -> Octet {
#if EXTRA
  if (is_extra) { return any_octet(IN_SIDE, p.extra_v, slot, t.kv_head, octet); }
#end
  return read_v(t, slot, octet);
}

// An entry is a key, or a place in the row's list of keys or of extra keys.
fn score_entry(tile: Tile, row: Row, thread: u32, index: i32, entries: vec2i, is_extra: bool) {
  var t = tile;
  t.keys = row.keys;
  var key = index;
  var slot = NOWHERE;
  if (index >= entries.x && index < entries.y) {
    if (is_extra) {
      slot = extra_slot(t, row, index);
    } else {
      if (p.indices.bank != 0u) { key = integer(p.indices, vec4(query_slot(t, row), index, 0)); }
      slot = key_slot(t, row.keys, key);
    }
  }
  var score = HIDDEN;
  if (slot.x >= 0) {
    var product = 0.0;
    for (var c = 0u; c < octet_count(p.q); c++) {
      product += add_dot(0.0, query[c], read_key(t, slot, c, is_extra));
    }
    if (!is_extra) {
      score = scores_of(t, one_row(row), vec4(key), vec4(true), vec4(product)).x;
    } else if (p.softcap != 0.0) {
      score = capped(vec4(product * p.scale)).x;
    } else {
      score = product * p.scale;
    }
  }
  key_scores[thread] = score;
  slots[thread] = slot;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let t = tile_of(id);
  if (t.is_empty) { return; }
  let row = row_of(t, 0u);
  if (thread < octet_count(p.q)) { query[thread] = read_q(t, row, thread); }
  let groups = THREADS / p.lanes;
  let group = thread / p.lanes;
  let octet = thread % p.lanes;

  var result = no_keys();
  for (var segment = 0; segment <= EXTRA; segment++) {
    let is_extra = segment == 1;
    var entries = select(t.keys, share_of(vec2(0, p.index_count), t.split), p.indices.bank != 0u);
    if (is_extra) { entries = share_of(vec2(0, p.extra_count), t.split); }
    for (var first = first_step(entries, THREADS); first < entries.y; first += THREADS) {
      workgroupBarrier();
      score_entry(t, row, thread, first + i32(thread), entries, is_extra);
      workgroupBarrier();
      for (var n = group; n < u32(min(entries.y - first, THREADS)); n += groups) {
        if (is_hidden(key_scores[n])) { continue; }
        // One key is a partial result with m = its score, l = 1 and O = its value.
        let value = read_value(t, slots[n], octet, is_extra);
        result = joined(result, Partial(RowStats(key_scores[n], 1.0), value));
      }
    }
  }
  result = join_threads(thread, result, select(1u, groups, group == 0u), p.lanes);
  if (group == 0u) { finish(t, row, octet, result); }
}
