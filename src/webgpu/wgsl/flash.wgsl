// FlashAttention: a tile of rows walks its keys a block at a time, with an online softmax.
#include block

// m' = max(m, max(S)), and l and O are multiplied by exp(m - m').
fn rescale_to_new_maxes() {
  let raised = raised_maxes();
#for i EACH
  let rescale = relative_exp(row_maxes[i], raised[i]);
  row_sums[i] *= rescale;
#for c OCTETS
  outputs[i * OCTETS + c] *= rescale;
#end
#end
  row_maxes = raised;
}

// Each call passes a constant, so that the usual loop has no branch for the careful one.
fn attend(t: Tile, is_careful: bool) {
  for (var first = first_step(t.keys, KEYS); first < t.keys.y; first += KEYS) {
    place_keys(t, first);
    multiply_keys(t);                // Q K^T
    score_block(t, first);           // S = scale * Q K^T + bias, or HIDDEN
    rescale_to_new_maxes();          // m = max(m, max(S))
    exponentiate_block(is_careful);  // P = exp(S - m)
    add_values(t, u32(min(t.keys.y - first, KEYS)), is_careful);  // l += sum(P), O += P V
  }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32,
#if NATIVE_MATRICES
        @builtin(subgroup_id) subgroup: u32, @builtin(num_subgroups) subgroups: u32,
#end
) {
  let t = tile_of(id);
  if (t.is_empty) { return; }
  begin_tile(t, thread);
#if NATIVE_MATRICES
  subgroup_place = vec2(subgroup, subgroups);
#end
  attend(t, false);
  if (starts_again()) {
    reset_maxes();
    attend(t, true);
  }
  finish_tile(t);  // O / l
}
