// Partial results: how they join, and how one becomes a row of the output.
#include scores

// An octet of a row over some of its keys. `top` is at least LEAST, and `total` is 0 without keys.
struct Part { top: f32, total: f32, sum: Octet }

fn no_keys() -> Part { return Part(LEAST, 0.0, Octet()); }

// exp(scores - top), which is 0 for a hidden score. The gaps are limited by their bits, since a
// compiler may turn a comparison of floats into `max`, which drops a NaN.
fn weights_of(scores: vec4f, top: vec4f) -> vec4f {
  const MINUS_256_BITS = 0xC3800000u;
  let gaps = scores - top;
  let is_far = bitcast<vec4u>(gaps) - MINUS_256_BITS <= vec4(MINUS_INFINITY_BITS - MINUS_256_BITS);
  return exp2(select(gaps, vec4(-256.0), is_far) * 1.4426950408889634);
}

fn weight_of(score: f32, top: f32) -> f32 { return weights_of(vec4(score), vec4(top)).x; }

fn joined(a: Part, b: Part) -> Part {
  let top = max(a.top, b.top);
  let weights = vec2(weight_of(a.top, top), weight_of(b.top, top));
  return Part(top, fma(b.total, weights.y, a.total * weights.x),
              add_weighted(a.sum * weights.x, weights.y, b.sum));
}

fn has_output(slot: Slot, octet: u32) -> bool { return slot.x >= 0 && 8u * octet < p.dv; }

// A row's parts lie one after another, each in whole octets of f32.
fn part_bytes() -> u32 { return (p.dv + 7u) / 8u * 32u; }

fn write_octet(at: u32, dtype: u32, x: Octet) {
  if (dtype == F32) {
    write_vector(at >> 4u, bitcast<vec4u>(x[0]));
    write_vector((at >> 4u) + 1u, bitcast<vec4u>(x[1]));
    return;
  }
  var words: vec4u;
#for i 4
  let pair = select(x[i / 2u].xy, x[i / 2u].zw, i % 2u == 1u);
  words[i] = to_float(dtype, pair.x) | (to_float(dtype, pair.y) << 16u);
#end
  write_vector(at >> 4u, words);
}

// Writes an octet of the output or, where the keys are split, of the part for the merge pass.
fn finish(t: Tile, row: Row, octet: u32, part: Part) {
  let slot = query_slot(t, row);
  if (!has_output(slot, octet)) { return; }
  let at = row_address(p.out.data, slot, row.head) + 8u * octet * p.out.data.strides.w;
  let lse_index = row_address(p.lse, slot, row.head) >> 2u;
  if (p.writes_parts != 0u) {
    let which = p.first_part + t.part;
    write_octet(at + which * part_bytes(), F32, part.sum);
    if (octet != 0u) { return; }
    let index = lse_index + 2u * which;
    atomicStore(&aux_data[index], bitcast<u32>(part.top));
    atomicStore(&aux_data[index + 1u], bitcast<u32>(part.total));
    return;
  }
  var whole = part;
  if (p.v_bias.bank != 0u) {
    whole.sum = add_weighted(part.sum, part.total,
                             bias_octet(p.v_bias, t.kv_head, octet, p.dv));
  }
  if (p.sinks.bank != 0u) {
    whole = joined(whole, Part(logit(p.sinks, entry(row.head)), 1.0, Octet()));
  }
  let is_empty = whole.total == 0.0;
  let total = select(whole.total, 1.0, is_empty);
  let x = whole.sum * (1.0 / total);
#if OUT_VECTORS
  write_octet(at, p.out.data.dtype, x);
#else
  for (var c = 0u; c < min(8u, p.dv - 8u * octet); c++) {
    write_float(at + c * p.out.data.strides.w, p.out.data.dtype,
                select(x[0], x[1], c >= 4u)[c & 3u]);
  }
#end
  if (octet == 0u && p.lse.bank != 0u) {
    let lse = bitcast<u32>(whole.top + log(total));
    atomicStore(&aux_data[lse_index], select(lse, MINUS_INFINITY_BITS, is_empty));
  }
}
