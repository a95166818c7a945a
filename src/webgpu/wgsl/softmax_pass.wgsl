// Turns one row of scores into weights, in place. The value pass divides by their sum. A thread
// keeps HELD vectors in registers, and reads the rest of a longer row twice.
#include results
#include stored

var<workgroup> bests: array<f32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let t = tile_of(id);
  if (t.is_empty) { return; }
  let first = stored_quad(t, t.slice, first_step(t.keys, KEYS)) + thread;
  let end = stored_quad(t, t.slice, (t.keys.y + KEYS - 1) / KEYS * KEYS);
  if (t.keys.x == t.keys.y) { return; }

  var held: array<vec4f, HELD>;
  var best = LEAST;
#for n HELD
  if (first + n * THREADS < end) {
    held[n] = bitcast<vec4f>(out_data[first + n * THREADS]);
    best = max(best, largest(held[n]));
  }
#end
  for (var at = first + HELD * THREADS; at < end; at += THREADS) {
    best = max(best, largest(bitcast<vec4f>(out_data[at])));
  }
  bests[thread] = best;
  workgroupBarrier();
  for (var other = 0u; other < THREADS; other++) { best = max(best, bests[other]); }

#for n HELD
  if (first + n * THREADS < end) {
    out_data[first + n * THREADS] = bitcast<vec4u>(weights_of(held[n], vec4(best)));
  }
#end
  for (var at = first + HELD * THREADS; at < end; at += THREADS) {
    out_data[at] = bitcast<vec4u>(weights_of(bitcast<vec4f>(out_data[at]), vec4(best)));
  }
  if (thread == 0u) { atomicStore(&aux_data[stored_top(t, t.slice, 0)], bitcast<u32>(best)); }
}
