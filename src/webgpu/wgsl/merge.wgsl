// Joins the partial results of each row: the second pass of split-KV, and `merge`. A row's threads
// are groups of `lanes`, one lane an octet, and the groups take its results in turn.
#include join

var<workgroup> room: array<vec4f, 3 * THREADS>;

fn read_partial(t: Tile, row: Row, octet: u32, which: u32) -> Partial {
  let slot = query_slot(t, row);
#if IMPORTS
  // A finished result has m = its log-sum-exp and l = 1. An infinite log-sum-exp of either sign
  // marks a result without keys, whose output may hold anything.
  let at = vec4(slot, row.head, 0);
  if ((integer(p.stats, at) & 0x7FFFFFFF) == i32(INFINITY_BITS)) { return no_keys(); }
  return Partial(RowStats(logit(p.stats, at), 1.0), read_q(t, row, octet));
#else
  let first = (row_address(p.q.data, slot, row.head) + which * partial_bytes()) >> 4u;
  let index = first + 2u * octet;
  let stats = (row_address(p.stats, slot, row.head) >> 2u) + 2u * which;
  return Partial(RowStats(bitcast<f32>(k_word(stats)), bitcast<f32>(k_word(stats + 1u))),
                 Octet(bitcast<vec4f>(q_vector(index)), bitcast<vec4f>(q_vector(index + 1u))));
#end
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let t = tile_of(id);
  if (t.is_empty) { return; }
  let groups = THREADS / (p.lanes * u32(p.tile_rows));
  let group = thread / p.lanes % groups;
  let octet = t.slice * p.lanes + thread % p.lanes;
  let row = place_of(t, thread / (p.lanes * groups));

  var result = no_keys();
  if (has_output(query_slot(t, row), octet)) {
    for (var which = group; which < p.partials; which += groups) {
      result = joined(result, read_partial(t, row, octet, which));
    }
  }
  result = join_threads(thread, result, select(1u, groups, group == 0u), p.lanes);
  if (group == 0u) { finish(t, row, octet, result); }
}
