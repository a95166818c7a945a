// Writes blocks of S = scale * Q K^T + bias, and for a folded softmax each row's max in them.
#include block
#include stored
#if MATRICES
#include matrix_scores
#end

fn store_scores(t: Tile, is_careful: bool) {
  var queries: Queries;
  if (!is_careful) { hold_queries(t, &queries); }
  for (var first = first_step(t.keys, KEYS); first < t.keys.y; first += KEYS) {
    multiply_keys(t, first, &queries, is_careful);
    score_block(t, first);
#for n EACH*QUADS
    write_vector(stored_quad(t, own_row(n / QUADS), first) + own_quad(n % QUADS),
                 bitcast<vec4u>(block[n]));
#end
    let best = raised_maxes();
    if (p.folds != 0u && lane == 0u) {
#for i EACH
      atomicStore(&aux_data[stored_max(t, own_row(i), first)], bitcast<u32>(best[i]));
#end
    }
#if MATRICES
    // The next block replaces this one's slots and scales.
    workgroupBarrier();
#end
  }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, thread: Thread) {
  let t = tile_of(id);
  if (t.is_empty) { return; }
  begin_tile(t, thread);
  store_scores(t, false);
#if MATRICES
  if (starts_again()) { store_scores(t, true); }
#end
}
