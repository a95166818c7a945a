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

  var row_max = LEAST;
  var row_sum = 0.0;
  var outputs: array<Octet, OCTETS>;
  let keys = intersection(t.keys, row.keys);
  for (var first = first_step(keys, 4) + 4 * i32(lane); first < keys.y; first += 4 * i32(lanes)) {
    // Q K^T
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
#if GENERAL
    // A mask or a bias can hide keys within the row's range, and their values may be NaN.
#for n 4
    slots[n] = select(slots[n], NOWHERE, is_hidden(scores[n]));
#end
#end
    // m' = max(m, max(S)), P = exp(S - m'), and l and O are multiplied by exp(m - m').
    let new_max = max(row_max, largest(scores));
    let rescale = relative_exp(row_max, new_max);
    let probabilities = relative_exps(scores, vec4(new_max));
    row_max = new_max;
    row_sum = fma(row_sum, rescale, sum_of(probabilities));
    // O += P V
#loop c OCTETS
    var sum = Octet();
#loop n 4
    sum = add_scaled(sum, probabilities[n], read_v(t, slots[n], c));
#end
    outputs[c] = add_scaled(sum, rescale, outputs[c]);
#end
  }

  for (var c = 0u; 8u * c < p.dv; c++) {
    var result = Partial(RowStats(row_max, row_sum), Octet());
#for own OCTETS
    if (c == own) { result.output = outputs[own]; }
#end
    result = join_threads(thread, result, select(1u, lanes, lane == 0u), tile_rows);
    if (lane == 0u) { finish(t, row, c, result); }
  }
}
