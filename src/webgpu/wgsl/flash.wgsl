// FlashAttention: a tile of rows walks its keys a block at a time, with an online softmax.
#include block
#if MATRICES
#include matrix_scores
#include matrix_values
#end

// m' = max(m, max(S)), and l and O are multiplied by exp(m - m').
fn rescale_to_new_maxes(is_careful: bool) {
  let raised = raised_maxes();
#for i EACH
  let rescale = relative_exp(row_maxes[i], raised[i]);
  row_sums[i] *= rescale;
#if DEFERS
  sum_scales[i] *= rescale;
  peaks[i] *= rescale;
  // Until the end only the careful way has an output in registers.
  if (is_careful)
#end
  {
#for c OCTETS
    outputs[i * OCTETS + c] *= rescale;
#end
  }
#end
  row_maxes = raised;
}

// Each call passes a constant, so that the usual loop has no branch for the careful one.
fn attend(t: Tile, is_careful: bool) {
  var queries: Queries;
  var sums: Sums;
  clear_sums(&sums);
  if (!is_careful) { hold_queries(t, &queries); }
  for (var first = first_step(t.keys, KEYS); first < t.keys.y; first += KEYS) {
    if (!is_careful) { fetch_values(t, first); }
    multiply_keys(t, first, &queries, is_careful);  // Q K^T
    score_block(t, first);                          // S = scale * Q K^T + bias, or HIDDEN
    rescale_to_new_maxes(is_careful);               // m = max(m, max(S))
    exponentiate_block(is_careful);                 // P = exp(S - m)
    add_row_sums();                                 // l += sum(P)
    add_values(t, first, &sums, is_careful);        // O += P V
  }
  if (!is_careful) { finish_values(&sums); }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, thread: Thread) {
  let t = tile_of(id);
  if (t.is_empty) { return; }
  begin_tile(t, thread);
  attend(t, false);
  if (starts_again()) {
    reset_maxes();
    attend(t, true);
  }
  finish_tile(t);  // O / l
}
