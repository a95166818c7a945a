// P = exp(S - max(S)) for one row, in place. The value pass divides by the row sum. A thread
// keeps HELD vectors in registers, and reads the rest of a longer row twice.
#include results
#include stored

var<workgroup> thread_maxes: array<f32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let t = tile_of(id);
  if (t.is_empty) { return; }
  let first = stored_quad(t, t.slice, first_step(t.keys, KEYS)) + thread;
  let end = stored_quad(t, t.slice, (t.keys.y + KEYS - 1) / KEYS * KEYS);
  if (t.keys.x == t.keys.y) { return; }

  var held: array<vec4f, HELD>;
  var row_max = LEAST;
#for n HELD
  if (first + n * THREADS < end) {
    held[n] = bitcast<vec4f>(out_data[first + n * THREADS]);
    row_max = max(row_max, largest(held[n]));
  }
#end
  for (var at = first + HELD * THREADS; at < end; at += THREADS) {
    row_max = max(row_max, largest(bitcast<vec4f>(out_data[at])));
  }
  thread_maxes[thread] = row_max;
  workgroupBarrier();
  for (var other = 0u; other < THREADS; other++) { row_max = max(row_max, thread_maxes[other]); }

#for n HELD
  if (first + n * THREADS < end) {
    out_data[first + n * THREADS] = bitcast<vec4u>(marked_exps(held[n], vec4(row_max)));
  }
#end
  for (var at = first + HELD * THREADS; at < end; at += THREADS) {
    out_data[at] = bitcast<vec4u>(marked_exps(bitcast<vec4f>(out_data[at]), vec4(row_max)));
  }
  if (thread == 0u) { atomicStore(&aux_data[stored_max(t, t.slice, 0)], bitcast<u32>(row_max)); }
}
