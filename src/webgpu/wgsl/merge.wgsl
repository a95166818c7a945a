// Joins the parts of each row. A row's threads are groups of `lanes`, one lane an octet, and the
// groups take its parts in turn.
#include join

var<workgroup> room: array<vec4f, 3 * THREADS>;

fn read_part(t: Tile, row: Row, octet: u32, which: u32) -> Part {
  let slot = query_slot(t, row);
#if IMPORTS
  // A finished result with its log-sum-exp.
  let lse = logit(p.weights, vec4(slot, row.head, 0));
  if (lse == HIDDEN) { return no_keys(); }
  return Part(lse, 1.0, read_q(t, row, octet));
#else
  let index = ((row_address(p.q.data, slot, row.head) + which * part_bytes()) >> 4u) + 2u * octet;
  let weight = (row_address(p.weights, slot, row.head) >> 2u) + 2u * which;
  return Part(bitcast<f32>(k_word(weight)), bitcast<f32>(k_word(weight + 1u)),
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

  var part = no_keys();
  if (has_output(query_slot(t, row), octet)) {
    for (var which = group; which < p.parts; which += groups) {
      part = joined(part, read_part(t, row, octet, which));
    }
  }
  part = join_threads(thread, part, select(1u, groups, group == 0u), p.lanes);
  if (group == 0u) { finish(t, row, octet, part); }
}
