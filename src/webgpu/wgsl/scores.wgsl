// From dot products to the scores that the softmax sees.
#include octets

fn row_of(t: Tile, index: u32) -> Row {
  var row = place_of(t, index);
  if (row.query < 0) { return row; }
  row.keys = visible_keys(t, row.query);
#if GENERAL
  for (var c = 0u; p.k_bias.bank != 0u && c < octet_count(p.q); c++) {
    row.shift = add_dot(row.shift, read_q(t, row, c),
                        bias_octet(p.k_bias, t.kv_head, c, p.q.channels));
  }
#end
  return row;
}

// The rows of four scores: one row with four keys, or four rows with one key.
struct Rows { query: vec4i, head: vec4i, low: vec4i, high: vec4i, shift: vec4f }

fn four_rows(a: Row, b: Row, c: Row, d: Row) -> Rows {
  return Rows(vec4(a.query, b.query, c.query, d.query), vec4(a.head, b.head, c.head, d.head),
              vec4(a.keys.x, b.keys.x, c.keys.x, d.keys.x),
              vec4(a.keys.y, b.keys.y, c.keys.y, d.keys.y),
              vec4(a.shift, b.shift, c.shift, d.shift));
}

fn one_row(row: Row) -> Rows { return four_rows(row, row, row, row); }

fn four_keys(first: i32) -> vec4i { return first + vec4(0, 1, 2, 3); }

fn are_placed(a: Slot, b: Slot, c: Slot, d: Slot) -> vec4<bool> {
  return vec4(a.x, b.x, c.x, d.x) >= vec4(0);
}

// softcap * tanh(scores / softcap). WGSL's tanh may be no better than its exp, which near 0 loses
// too much under a large cap, so a polynomial serves there.
fn capped(scores: vec4f) -> vec4f {
  let x = scores / p.softcap;
  let z = x * x;
  // This starts from the scores, since under a huge cap x may underflow.
  let near = scores + scores * z * (-0.33333328 + z * (0.13333027 + z * (-0.05390769 +
             z * (0.02134252 + z * -0.00672697))));
  let far = sign(x) * (1.0 - 2.0 / (exp(2.0 * min(abs(x), vec4(20.0))) + 1.0));
  return select(near, p.softcap * far, z > vec4(0.25));
}

// The entries of a bias or mask. Those of hidden scores may lie outside it, and are not read.
fn score_bits(a: Array, t: Tile, rows: Rows, keys: vec4i, visible: vec4<bool>) -> vec4u {
  let at = address(a, entry(t.sequence)) + vec4u(rows.head) * a.strides.y +
           vec4u(rows.query) * a.strides.z + vec4u(keys) * a.strides.w;
  return side_bits4(a.bank, select(vec4u(), at, visible));
}

fn logits(dtype: u32, bits: vec4u) -> vec4f {
  return vec4(from_logit(dtype, bits.x), from_logit(dtype, bits.y), from_logit(dtype, bits.z),
              from_logit(dtype, bits.w));
}

fn biased(scores: vec4f, bias: vec4f) -> vec4f {
  return select(scores + bias, vec4(HIDDEN), are_hidden(bias));
}

#if BIAS_VECTORS
// Four adjacent entries in one load. Those of a row or keys past the end are the binding's first.
fn bias_quad(t: Tile, row: Row, key: i32) -> vec4f {
  let at = address(p.bias, vec4(t.sequence, row.head, row.query, key));
  let words = side1[select(0u, at / (4u * BIAS_WORDS), row.query >= 0 && key < t.keys.y)];
#if BIAS_WORDS/4
  return logits(F32, words);
#else
  return logits(BIAS_FORMAT, words.xxyy >> vec4(0u, 16u, 0u, 16u));
#end
}
#end

fn are_in_range(t: Tile, rows: Rows, keys: vec4i) -> vec4<bool> {
  return (keys >= max(rows.low, vec4(t.keys.x))) & (keys < min(rows.high, vec4(t.keys.y)));
}

#if BLOCK_MASK
// Which of the visible scores the block mask shows. An entry of 1 is a full block, and those from 2
// on name the bits of a partial one.
fn shown_by_blocks(t: Tile, rows: Rows, keys: vec4i, visible: vec4<bool>) -> vec4<bool> {
  var of_blocks = rows;
  of_blocks.head /= p.block_heads;
  of_blocks.query /= p.block_queries;
  var entries = score_bits(p.mask_blocks, t, of_blocks, keys / p.block_keys, visible);
  if (p.blocks_are_flags != 0u) { entries = min(entries & vec4(0xFFu), vec4(1u)); }
  let is_partial = visible & (entries - 2u < vec4(p.partial_blocks));
  let places = vec4u(keys % p.block_keys);
  let strides = p.mask_bits.strides;
  let at = p.mask_bits.offset + (entries - 2u) * strides.x +
           vec4u(rows.query % p.block_queries) * strides.y + places / 32u * strides.z;
  let words = side_bits4(p.mask_bits.bank, select(vec4u(), at, is_partial));
  return select(entries, (words >> (places % 32u)) & vec4(1u), is_partial) == vec4(1u);
}
#end

// `placed` says which of the keys have a slot.
fn scores_of(t: Tile, rows: Rows, keys: vec4i, placed: vec4<bool>, dots: vec4f) -> vec4f {
  var visible = are_in_range(t, rows, keys);
#if GENERAL
  visible &= placed;
  var scores = (dots + rows.shift) * p.scale;
  if (p.softcap != 0.0) { scores = capped(scores); }
  if (p.alibi.bank != 0u) {
    let at = p.alibi.offset + vec4u(rows.head) * p.alibi.strides.x;
    let bits = side_bits4(p.alibi.bank, at);
    let distances = abs(f32(t.start) + p.q_start + vec4f(rows.query - keys));
#for i 4
    scores[i] = fma(-from_float(p.alibi.dtype, bits[i]), distances[i], scores[i]);
#end
  }
  if (p.bias.bank != 0u) {
    scores = biased(scores, logits(p.bias.dtype, score_bits(p.bias, t, rows, keys, visible)));
  }
  if (p.mask.bank != 0u) {
    visible &= (score_bits(p.mask, t, rows, keys, visible) & vec4(0xFFu)) != vec4u();
  }
#if BLOCK_MASK
  visible &= shown_by_blocks(t, rows, keys, visible);
#end
#else
  let scores = dots * p.scale;
#end
  return select(vec4(HIDDEN), scores, visible);
}

fn largest(x: vec4f) -> f32 { return max(max(x.x, x.y), max(x.z, x.w)); }
fn sum_of(x: vec4f) -> f32 { return (x.x + x.y) + (x.z + x.w); }
