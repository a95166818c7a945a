// A tile of rows walks its keys a block at a time, with an online softmax.
#include block

fn raise_tops() {
  let raised = raised_tops();
#for i EACH
  let kept = weight_of(tops[i], raised[i]);
  totals[i] *= kept;
#for c OCTETS
  sums[i * OCTETS + c] *= kept;
#end
#end
  tops = raised;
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
  for (var first = first_step(t.keys, KEYS); first < t.keys.y; first += KEYS) {
    place_keys(t, first);
    multiply_keys(t);
    score_block(t, first);
    raise_tops();
    weigh_block();
    add_values(t, u32(min(t.keys.y - first, KEYS)));
  }
  finish_tile(t);
}
