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

  var top = LEAST;
  var total = 0.0;
  var sums: array<Octet, OCTETS>;
  var held: Octet;
  for (var first = first_step(t.keys, 4); first < t.keys.y; first += 4) {
    var dots = vec4f();
    var placed = vec4(false);
    for (var n = 0; n < 4; n++) {
      let slot = key_slot(t, t.keys, first + n);
      var product = 0.0;
#for c OCTETS
      if (c % FEWEST_LANES == 0u && (c & (lanes - 1u)) == 0u) { held = read_k(t, slot, c + lane); }
      product = add_dot(product, query[c], octet_of_lane(held, c & (lanes - 1u)));
#end
      dots = vec4(dots.yzw, product);
      placed = vec4(placed.yzw, slot.x >= 0);
    }
    let scores = scores_of(t, one_row(row), four_keys(first), placed, dots);
    let new_top = max(top, largest(scores));
    let kept = weight_of(top, new_top);
    var weights = weights_of(scores, vec4(new_top));
    top = new_top;
    total = fma(total, kept, sum_of(weights));
#for c OCTETS
    sums[c] *= kept;
#end
    for (var n = 0; n < 4; n++) {
      let slot = key_slot(t, t.keys, first + n);
#for c OCTETS
      if (c % FEWEST_LANES == 0u && (c & (lanes - 1u)) == 0u) { held = read_v(t, slot, c + lane); }
      sums[c] = add_weighted(sums[c], weights.x, octet_of_lane(held, c & (lanes - 1u)));
#end
      weights = weights.yzwx;
    }
  }

  for (var c = 0u; 8u * c < p.dv; c++) {
    finish(t, row, c, Part(top, total, sums[0]));
#for next OCTETS-1
    sums[next] = sums[next + 1u];
#end
  }
}
