// Heads so narrow that a thread holds a whole query and a whole output. The threads of a row
// take four keys each in turn, and are joined at the end.
#include join

var<workgroup> room: array<vec4f, 3 * THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let t = tile_of(id);
  if (t.is_empty) { return; }
  // Neighbours have different rows, so that they read the same keys.
  let tile_rows = u32(p.tile_rows);
  let lane = thread / tile_rows;
  let lanes = THREADS / tile_rows;
  let row = row_of(t, thread % tile_rows);
  var query: array<Octet, OCTETS>;
#loop c OCTETS
  query[c] = read_q(t, row, c);
#end

  var top = LEAST;
  var total = 0.0;
  var sums: array<Octet, OCTETS>;
  let keys = intersection(t.keys, row.keys);
  for (var first = first_step(keys, 4) + 4 * i32(lane); first < keys.y; first += 4 * i32(lanes)) {
    var slots: array<Slot, 4>;
    var dots = vec4f();
#loop n 4
    slots[n] = key_slot(t, keys, first + i32(n));
#loop c OCTETS
    dots[n] = add_dot(dots[n], query[c], read_k(t, slots[n], c));
#end
#end
    let placed = are_placed(slots[0], slots[1], slots[2], slots[3]);
    let scores = scores_of(t, one_row(row), four_keys(first), placed, dots);
    let new_top = max(top, largest(scores));
    let kept = weight_of(top, new_top);
    let weights = weights_of(scores, vec4(new_top));
    top = new_top;
    total = fma(total, kept, sum_of(weights));
#loop c OCTETS
    var sum = Octet();
#loop n 4
    sum = add_weighted(sum, weights[n], read_v(t, slots[n], c));
#end
    sums[c] = add_weighted(sum, kept, sums[c]);
#end
  }

  for (var c = 0u; 8u * c < p.dv; c++) {
    var part = Part(top, total, Octet());
#for own OCTETS
    if (c == own) { part.sum = sums[own]; }
#end
    part = join_threads(thread, part, select(1u, lanes, lane == 0u), tile_rows);
    if (lane == 0u) { finish(t, row, c, part); }
  }
}
