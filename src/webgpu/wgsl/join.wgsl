// Joins the partial results of a workgroup's threads, through three vectors a thread of `room`.
#include results

// Returns the results of `count` threads, `stride` apart from this one on, summed in that order.
// Every thread calls it, and those that lead nobody pass a count of 1.
fn join_threads(thread: u32, own: Partial, count: u32, stride: u32) -> Partial {
  workgroupBarrier();
  room[thread] = vec4(own.stats.max, own.stats.sum, 0.0, 0.0);
  room[THREADS + thread] = own.output[0];
  room[2u * THREADS + thread] = own.output[1];
  workgroupBarrier();
  if (count == 1u) { return own; }
  // With the row max known first, no term has to wait for the one before it.
  var result = no_keys();
  for (var n = 0u; n < count; n++) {
    result.stats.max = max(result.stats.max, room[thread + n * stride].x);
  }
  for (var n = 0u; n < count; n++) {
    let other = thread + n * stride;
    let factor = relative_exp(room[other].x, result.stats.max);
    result.stats.sum = fma(room[other].y, factor, result.stats.sum);
    result.output = add_scaled(result.output, factor,
                               Octet(room[THREADS + other], room[2u * THREADS + other]));
  }
  return result;
}
