// Partial results of the online softmax: how they join, and how one becomes a row of the output.
#include scores

// A row's maximum m over some of its keys, and its sum l of exp(score - m). Without keys they are
// LEAST and 0.
struct RowStats { max: f32, sum: f32 }

// With them, an octet of the row's unnormalized output O = P V.
struct Partial { stats: RowStats, output: Octet }

fn no_keys() -> Partial { return Partial(RowStats(LEAST, 0.0), Octet()); }

const LOG2_E = 1.4426950408889634;

// exp(scores - row_max), which is 0 for a hidden score. The gaps are limited by their bits, since a
// compiler may turn a comparison of floats into `max`, which drops a NaN.
fn relative_exps(scores: vec4f, row_max: vec4f) -> vec4f {
  const MINUS_256_BITS = 0xC3800000u;
  let gaps = scores - row_max;
  let is_far = bitcast<vec4u>(gaps) - MINUS_256_BITS <= vec4(MINUS_INFINITY_BITS - MINUS_256_BITS);
  return exp2(select(gaps, vec4(-256.0), is_far) * LOG2_E);
}

fn relative_exp(score: f32, row_max: f32) -> f32 {
  return relative_exps(vec4(score), vec4(row_max)).x;
}

// The same, with -0 for a hidden score. That tells it from a visible key whose probability
// underflows, through which a NaN still has to reach the row.
fn marked_exps(scores: vec4f, row_max: vec4f) -> vec4f {
  return bitcast<vec4f>(select(bitcast<vec4u>(relative_exps(scores, row_max)),
                               vec4(MINUS_ZERO_BITS), are_hidden(scores)));
}

fn is_marked_hidden(probability: f32) -> bool {
  return bitcast<u32>(probability) == MINUS_ZERO_BITS;
}

// m = max(m_a, m_b), and l and O are the sums of both sides' times exp(m_side - m).
fn joined(a: Partial, b: Partial) -> Partial {
  let row_max = max(a.stats.max, b.stats.max);
  let factors = vec2(relative_exp(a.stats.max, row_max), relative_exp(b.stats.max, row_max));
  return Partial(RowStats(row_max, fma(b.stats.sum, factors.y, a.stats.sum * factors.x)),
                 add_scaled(a.output * factors.x, factors.y, b.output));
}

fn has_output(slot: Slot, octet: u32) -> bool { return slot.x >= 0 && 8u * octet < p.dv; }

// A row's partial outputs lie one after another, each in whole octets of f32.
fn partial_bytes() -> u32 { return (p.dv + 7u) / 8u * 32u; }

fn write_octet(at: u32, dtype: u32, x: Octet) {
  if (dtype == F32) {
    write_vector(at >> 4u, bitcast<vec4u>(x[0]));
    write_vector((at >> 4u) + 1u, bitcast<vec4u>(x[1]));
    return;
  }
  var words: vec4u;
  if (dtype == F16) {
#for i 4
    words[i] = to_f16(x[i / 2u][i % 2u * 2u]) | (to_f16(x[i / 2u][i % 2u * 2u + 1u]) << 16u);
#end
  } else {
#for i 4
    words[i] = to_bf16(x[i / 2u][i % 2u * 2u]) | (to_bf16(x[i / 2u][i % 2u * 2u + 1u]) << 16u);
#end
  }
  write_vector(at >> 4u, words);
}

// Writes an octet of the output O / l or, under split-KV, the partial result for the merge pass.
fn finish(t: Tile, row: Row, octet: u32, own: Partial) {
  let slot = query_slot(t, row);
  if (!has_output(slot, octet)) { return; }
  let at = row_address(p.out.data, slot, row.head) + 8u * octet * p.out.data.strides.w;
  let lse_index = row_address(p.lse, slot, row.head) >> 2u;
  if (p.writes_partials != 0u) {
    let which = p.first_partial + t.split;
    write_octet(at + which * partial_bytes(), F32, own.output);
    if (octet != 0u) { return; }
    let index = lse_index + 2u * which;
    atomicStore(&aux_data[index], bitcast<u32>(own.stats.max));
    atomicStore(&aux_data[index + 1u], bitcast<u32>(own.stats.sum));
    return;
  }
  var whole = own;
  if (p.v_bias.bank != 0u) {
    whole.output = add_scaled(own.output, own.stats.sum,
                              bias_octet(p.v_bias, t.kv_head, octet, p.dv));
  }
  if (p.sinks.bank != 0u) {
    whole = joined(whole, Partial(RowStats(logit(p.sinks, entry(row.head)), 1.0), Octet()));
  }
  let is_empty = whole.stats.sum == 0.0;
  let row_sum = select(whole.stats.sum, 1.0, is_empty);
  let x = whole.output * (1.0 / row_sum);
#if OUT_VECTORS
  write_octet(at, p.out.data.dtype, x);
#else
  for (var c = 0u; c < min(8u, p.dv - 8u * octet); c++) {
    write_float(at + c * p.out.data.strides.w, p.out.data.dtype,
                select(x[0], x[1], c >= 4u)[c & 3u]);
  }
#end
  if (octet == 0u && p.lse.bank != 0u) {
    let lse = bitcast<u32>(whole.stats.max + log(row_sum));
    atomicStore(&aux_data[lse_index], select(lse, MINUS_INFINITY_BITS, is_empty));
  }
}
