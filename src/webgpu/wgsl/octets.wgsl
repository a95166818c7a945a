// Eight channels of q, k or v at a time. Whatever lies in no slot or past the row reads as 0.
#include tiles

// A format is a constant of the kernel where that pays, and else a parameter.
#if Q_FIXED
fn q_format() -> u32 { return Q_FORMAT; }
#else
fn q_format() -> u32 { return p.q.data.dtype; }
#end
#if K_FIXED
fn k_format() -> u32 { return K_FORMAT; }
#else
fn k_format() -> u32 { return p.k.data.dtype; }
#end
#if V_FIXED
fn v_format() -> u32 { return V_FORMAT; }
#else
fn v_format() -> u32 { return p.v.data.dtype; }
#end

fn has_octet(s: Store, slot: Slot, octet: u32) -> bool {
  return slot.x >= 0 && 8u * octet < s.channels;
}

fn octet_count(s: Store) -> u32 { return (s.channels + 7u) >> 3u; }

// The slow way, for every format and layout.
fn any_octet(source: u32, s: Store, slot: Slot, head: i32, octet: u32) -> Octet {
  var low = vec4f();
  var high = vec4f();
  for (var c = 8u * octet; slot.x >= 0 && c < min(8u * octet + 8u, s.channels); c++) {
    let x = element(source, s, slot, head, c);
    low = select(low, vec4(x), vec4(c & 7u) == vec4(0u, 1u, 2u, 3u));
    high = select(high, vec4(x), vec4(c & 7u) == vec4(4u, 5u, 6u, 7u));
  }
  return Octet(low, high);
}

// Where an aligned octet is, in vectors. An absent one is loaded from the start, without a branch
// that would keep a thread's loads from overlapping.
fn vector_index(s: Store, slot: Slot, head: i32, octet: u32, dtype: u32) -> u32 {
  let index = (row_address(s.data, slot, head) >> 4u) + octet * select(1u, 2u, dtype == F32);
  return select(0u, index, has_octet(s, slot, octet));
}

fn float_quad(dtype: u32, narrow: vec2u, wide: vec4u) -> vec4f {
  let widened = select(brain_halves(narrow.x, narrow.y), halves(narrow.x, narrow.y), dtype == F16);
  return select(widened, bitcast<vec4f>(wide), dtype == F32);
}

// `second` only counts for f32.
fn float_octet(dtype: u32, first: vec4u, second: vec4u, is_present: bool) -> Octet {
  let a = select(vec4u(), first, is_present);
  return Octet(float_quad(dtype, a.xy, a),
               float_quad(dtype, a.zw, select(vec4u(), second, is_present)));
}

fn block_codes(dtype: u32, word: u32, octet: u32) -> vec4f {
  let bytes = bitcast<vec4i>(vec4(word) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u);
  let nibbles = (vec4(word >> (2u * (octet & 2u))) >> vec4(0u, 8u, 16u, 24u)) & vec4(15u);
  return vec4f(select(vec4i(nibbles) - 8, bytes, dtype == Q8_0));
}

// A block is aligned to two bytes only.
fn block_octet(source: u32, s: Store, slot: Slot, head: i32, octet: u32, dtype: u32) -> Octet {
  let is_present = has_octet(s, slot, octet);
  let block = select(0u, row_address(s.data, slot, head) + (octet >> 2u) * block_bytes(dtype),
                     is_present);
  let at = block + 2u + 8u * (octet & select(1u, 3u, dtype == Q8_0));
  let words = vec3(data_word(source, 0u, at >> 2u), data_word(source, 0u, (at + 4u) >> 2u),
                   data_word(source, 0u, (at + 6u) >> 2u));
  let codes = select(words.xy, (words.xy >> vec2(16u)) | (words.yz << vec2(16u)), (at & 2u) != 0u);
  let scale = from_f16_scale(select(0u, data_bits(source, 0u, block), is_present));
  return Octet(scale * block_codes(dtype, codes.x, octet),
               scale * block_codes(dtype, codes.y, octet));
}

// Of a [head, channel] array.
fn bias_octet(a: Array, head: i32, octet: u32, channels: u32) -> Octet {
  var x: Octet;
#for half 2
  let c = 8u * octet + 4u * half + vec4(0u, 1u, 2u, 3u);
  let at = address(a, entry(head)) + min(c, vec4(channels - 1u)) * a.strides.y;
  let bits = select(vec4u(), side_bits4(a.bank, at), c < vec4(channels));
  x[half] = vec4(from_float(a.dtype, bits.x), from_float(a.dtype, bits.y),
                 from_float(a.dtype, bits.z), from_float(a.dtype, bits.w));
#end
  return x;
}

fn read_q(t: Tile, row: Row, octet: u32) -> Octet {
  let slot = query_slot(t, row);
#if Q_VECTORS
  let index = vector_index(p.q, slot, row.head, octet, q_format());
  var x = float_octet(q_format(), q_data[index], q_data[index + u32(q_format() == F32)],
                      has_octet(p.q, slot, octet));
#else
  var x = any_octet(IN_Q, p.q, slot, row.head, octet);
#end
#if Q_BIAS
  if (p.q_bias.bank != 0u) { x += bias_octet(p.q_bias, row.head, octet, p.q.channels); }
#end
  return x;
}

fn read_k(t: Tile, slot: Slot, octet: u32) -> Octet {
#if K_VECTORS
  let index = vector_index(p.k, slot, t.kv_head, octet, k_format());
  return float_octet(k_format(), k_data[index], k_data[index + u32(k_format() == F32)],
                     has_octet(p.k, slot, octet));
#elif K_BLOCKS
  return block_octet(IN_K, p.k, slot, t.kv_head, octet, k_format());
#else
  return any_octet(IN_K, p.k, slot, t.kv_head, octet);
#end
}

fn read_v(t: Tile, slot: Slot, octet: u32) -> Octet {
#if V_VECTORS
  let index = vector_index(p.v, slot, t.kv_head, octet, v_format());
  return float_octet(v_format(), v_data[index], v_data[index + u32(v_format() == F32)],
                     has_octet(p.v, slot, octet));
#elif V_BLOCKS
  return block_octet(IN_V, p.v, slot, t.kv_head, octet, v_format());
#else
  return any_octet(IN_V, p.v, slot, t.kv_head, octet);
#end
}

// Every step is fused and in order, so that a row's bits do not depend on its place in a tile.
fn add_dot(sum: f32, a: Octet, b: Octet) -> f32 {
  var x = sum;
#for c 8
  x = fma(a[c / 4u][c % 4u], b[c / 4u][c % 4u], x);
#end
  return x;
}

fn add_scaled(sum: Octet, factor: f32, x: Octet) -> Octet {
  return Octet(fma(vec4(factor), x[0], sum[0]), fma(vec4(factor), x[1], sum[1]));
}
