// As `SumProblem` in core/sum_problem.hpp. A thread has one element.
#include arrays

fn is_padding(at: vec4i) -> bool {
  return (p.keeps.bank != 0u && integer(p.keeps, at) <= 0) ||
         (p.lengths.bank != 0u && at.w >= integer(p.lengths, entry(at.x)));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let first = vec4(p.sequences.x, p.heads.x, p.rows.x, p.columns.x);
  let sizes = vec4(p.sequences.y, p.heads.y, p.rows.y, p.columns.y) - first;
  let n = i32(workgroup_number(id) * THREADS + thread);
  let steps = n / vec4(sizes.y * sizes.z * sizes.w, sizes.z * sizes.w, sizes.w, 1);
  if (steps.x >= sizes.x) { return; }
  let at = first + steps % sizes;

  var x = 0.0;
  if (p.a.bank != 0u) {
    // A bias of -inf stays one, without passing through arithmetic.
    if (p.out.dtype == F32 && logit(p.a, at) == HIDDEN) {
      write_bits(address(p.out, at), 0xFFFFFFFFu, MINUS_INFINITY_BITS);
      return;
    }
    x = number(p.a, at);
  }
  if (p.b.bank != 0u) { x += number(p.b, at); }
  if (is_padding(at)) { x += p.padding_term; }
  write_float(address(p.out, at), p.out.dtype, x);
}
