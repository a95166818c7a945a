// Joins the partial results of a workgroup's threads, through three vectors a thread of `room`.
#include results

// Returns the results of `count` threads, `stride` apart from this one on, joined in that order.
// Every thread calls it, and those that lead nobody pass a count of 1.
fn join_threads(thread: u32, own: Partial, count: u32, stride: u32) -> Partial {
  workgroupBarrier();
  room[thread] = vec4(own.stats.max, own.stats.sum, 0.0, 0.0);
  room[THREADS + thread] = own.output[0];
  room[2u * THREADS + thread] = own.output[1];
  workgroupBarrier();
  var result = own;
  for (var n = 1u; n < count; n++) {
    let other = thread + n * stride;
    result = joined(result, Partial(RowStats(room[other].x, room[other].y),
                                    Octet(room[THREADS + other], room[2u * THREADS + other])));
  }
  return result;
}
