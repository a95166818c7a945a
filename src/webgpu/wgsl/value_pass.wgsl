// O = P V, from materialized probabilities. With a folded softmax it reads scores, and takes their
// exponentials itself, relative to each row's max over all blocks.
#include block
#include stored
#if MATRICES
#include matrix_values
#end

fn read_maxes(t: Tile) {
  var blocks = vec2(first_step(t.reach, KEYS), t.reach.y);
  if (p.folds == 0u) { blocks = vec2(0, min(t.reach.y - t.reach.x, 1)); }
  for (var key = blocks.x + i32(lane) * KEYS; key < blocks.y; key += LANES * KEYS) {
#for i EACH
    row_maxes[i] = max(row_maxes[i], bitcast<f32>(k_word(stored_max(t, own_row(i), key))));
#end
  }
  row_maxes = across_lanes(row_maxes, false);
}

fn add_blocks(t: Tile, is_careful: bool) {
  var sums: Sums;
  clear_sums(&sums);
  for (var first = first_step(t.keys, KEYS); first < t.keys.y; first += KEYS) {
    if (!is_careful) { fetch_values(t, first); }
#for n EACH*QUADS
    block[n] = bitcast<vec4f>(q_vector(stored_quad(t, own_row(n / QUADS), first) +
                                       own_quad(n % QUADS)));
#end
    place_keys(t, first);  // Its barrier also ends the last block.
    if (p.folds != 0u) { exponentiate_block(is_careful); }  // P = exp(S - m)
    add_row_sums();                                         // l += sum(P)
    add_values(t, first, &sums, is_careful);                // O += P V
  }
  if (!is_careful) { finish_values(&sums); }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, thread: Thread) {
  let t = tile_of(id);
  if (t.is_empty) { return; }
  begin_tile(t, thread);
  read_maxes(t);
  add_blocks(t, false);
  if (starts_again()) { add_blocks(t, true); }
  finish_tile(t);  // O / l
}
