// Joins the parts that the threads of a workgroup hold, through three vectors a thread of `room`.
#include results

// Returns the parts of `count` threads, `stride` apart from this one on, joined in that order.
// Every thread calls it, and those that lead nobody pass a count of 1.
fn join_threads(thread: u32, own: Part, count: u32, stride: u32) -> Part {
  workgroupBarrier();
  room[thread] = vec4(own.top, own.total, 0.0, 0.0);
  room[THREADS + thread] = own.sum[0];
  room[2u * THREADS + thread] = own.sum[1];
  workgroupBarrier();
  var part = own;
  for (var n = 1u; n < count; n++) {
    let other = thread + n * stride;
    part = joined(part, Part(room[other].x, room[other].y,
                             Octet(room[THREADS + other], room[2u * THREADS + other])));
  }
  return part;
}
