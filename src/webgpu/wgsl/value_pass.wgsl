// Multiplies materialized weights by the values. With a folded softmax it reads scores, and weighs
// them by each row's top over all blocks.
#include block
#include stored

fn read_tops(t: Tile) {
  var blocks = vec2(first_step(t.reach, KEYS), t.reach.y);
  if (p.folds == 0u) { blocks = vec2(0, min(t.reach.y - t.reach.x, 1)); }
  for (var key = blocks.x + i32(lane) * KEYS; key < blocks.y; key += LANES * KEYS) {
#for i EACH
    tops[i] = max(tops[i], bitcast<f32>(k_word(stored_top(t, own_row(i), key))));
#end
  }
  tops = across_lanes(tops, false);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let t = tile_of(id);
  if (t.is_empty) { return; }
  begin_tile(t, thread);
  read_tops(t);
  for (var first = first_step(t.keys, KEYS); first < t.keys.y; first += KEYS) {
#for n EACH*QUADS
    block[n] = bitcast<vec4f>(q_vector(stored_quad(t, own_row(n / QUADS), first) +
                                       own_quad(n % QUADS)));
#end
    place_keys(t, first);
    if (p.folds != 0u) { weigh_block(); }
    add_values(t, u32(min(t.keys.y - first, KEYS)));
  }
  finish_tile(t);
}
