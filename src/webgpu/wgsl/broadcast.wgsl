// One row a thread, and no workgroup memory. Each lane of a subgroup loads one octet of a key or
// value, and hands it to the others. Any subgroup size will do.
#include results

// Every subgroup has at least this many lanes.
const FEWEST_LANES = 4u;

fn octet_of_lane(x: Octet, lane: u32) -> Octet {
  return Octet(subgroupShuffle(x[0], lane), subgroupShuffle(x[1], lane));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32,
        @builtin(subgroup_invocation_id) lane: u32, @builtin(subgroup_size) lanes: u32) {
  let t = tile_of(id);
  if (t.is_empty) { return; }
  let row = row_of(t, thread);
  var query: array<Octet, OCTETS>;
#for c OCTETS
  query[c] = read_q(t, row, c);
#end

  var row_max = LEAST;
  var row_sum = 0.0;
  var outputs: array<Octet, OCTETS>;
  var held: Octet;
  for (var first = first_step(t.keys, 4); first < t.keys.y; first += 4) {
    // Q K^T
    var dots = vec4f();
    var placed = vec4(false);
    for (var n = 0; n < 4; n++) {
      let slot = key_slot(t, t.keys, first + n);
      var product = 0.0;
#for c OCTETS
      if (c % FEWEST_LANES == 0u && (c & (lanes - 1u)) == 0u) { held = read_k(t, slot, c + lane); }
      product = add_dot(product, query[c], octet_of_lane(held, c & (lanes - 1u)));
#end
      // The dot products and their flags move through a vector, which a loop cannot index.
      dots = vec4(dots.yzw, product);
      placed = vec4(placed.yzw, slot.x >= 0);
    }
    var scores = scores_of(t, one_row(row), four_keys(first), placed, dots);
    // m' = max(m, max(S)), P = exp(S - m'), and l and O are multiplied by exp(m - m').
    let new_max = max(row_max, largest(scores));
    let rescale = relative_exp(row_max, new_max);
    var probabilities = relative_exps(scores, vec4(new_max));
    row_max = new_max;
    row_sum = fma(row_sum, rescale, sum_of(probabilities));
#for c OCTETS
    outputs[c] *= rescale;
#end
    // O += P V
    for (var n = 0; n < 4; n++) {
      let slot = key_slot(t, t.keys, first + n);
#for c OCTETS
      if (c % FEWEST_LANES == 0u && (c & (lanes - 1u)) == 0u) { held = read_v(t, slot, c + lane); }
      let value = octet_of_lane(held, c & (lanes - 1u));
      if (!is_hidden(scores.x)) { outputs[c] = add_scaled(outputs[c], probabilities.x, value); }
#end
      scores = scores.yzwx;
      probabilities = probabilities.yzwx;
    }
  }

  for (var c = 0u; 8u * c < p.dv; c++) {
    finish(t, row, c, Partial(RowStats(row_max, row_sum), outputs[0]));
#for next OCTETS-1
    outputs[next] = outputs[next + 1u];
#end
  }
}
