// The bindings, and single elements of the arrays in them. An address counts bytes from the start
// of its binding and wraps around, so a binding may start anywhere within an array.
#include numbers

struct Array {
  strides: vec4u,
  offset: u32,
  dtype: u32,
  // Zero if the array is absent. For the arrays beside q, k and v, which `side` holds it.
  bank: u32,
  unused: u32,
}

// Rows in any format: [outer, token, head, channel], as `Rows` in core/problem.hpp.
struct Store {
  data: Array,
  scales: Array,
  divisor: Array,
  channels: u32,
  channels_per_scale: u32,
  scales_per_row: u32,
  swizzled_columns: u32,
  outer_count: i32,
  token_count: i32,
  unused: vec2u,
}

// Where a token is stored: (outer, token).
alias Slot = vec2i;
const NOWHERE = Slot(-1, 0);

@group(0) @binding(0) var<uniform> p: Params;
#if Q_VECTORS
@group(0) @binding(1) var<storage> q_data: array<vec4u>;
fn q_word(index: u32) -> u32 { return q_data[index >> 2u][index & 3u]; }
fn q_vector(index: u32) -> vec4u { return q_data[index]; }
#else
@group(0) @binding(1) var<storage> q_data: array<u32>;
fn q_word(index: u32) -> u32 { return q_data[index]; }
fn q_vector(index: u32) -> vec4u {
  return vec4(q_data[4u * index], q_data[4u * index + 1u], q_data[4u * index + 2u],
              q_data[4u * index + 3u]);
}
#end
#if K_VECTORS
@group(0) @binding(2) var<storage> k_data: array<vec4u>;
fn k_word(index: u32) -> u32 { return k_data[index >> 2u][index & 3u]; }
#else
@group(0) @binding(2) var<storage> k_data: array<u32>;
fn k_word(index: u32) -> u32 { return k_data[index]; }
#end
#if V_VECTORS
@group(0) @binding(3) var<storage> v_data: array<vec4u>;
fn v_word(index: u32) -> u32 { return v_data[index >> 2u][index & 3u]; }
#else
@group(0) @binding(3) var<storage> v_data: array<u32>;
fn v_word(index: u32) -> u32 { return v_data[index]; }
#end
#if BIAS_VECTORS
// The bias is always the first of the side arrays. An element here holds four of its entries.
#if BIAS_WORDS/4
alias BiasQuad = vec4u;
#else
alias BiasQuad = vec2u;
#end
@group(0) @binding(4) var<storage> side1: array<BiasQuad>;
fn side1_word(index: u32) -> u32 { return side1[index / BIAS_WORDS][index % BIAS_WORDS]; }
#else
@group(0) @binding(4) var<storage> side1: array<u32>;
fn side1_word(index: u32) -> u32 { return side1[index]; }
#end
@group(0) @binding(5) var<storage> side2: array<u32>;
@group(0) @binding(6) var<storage> side3: array<u32>;
#if OUT_VECTORS
@group(0) @binding(7) var<storage, read_write> out_data: array<vec4u>;
fn write_vector(index: u32, words: vec4u) { out_data[index] = words; }
#else
// Neighbours in one word may belong to different invocations.
@group(0) @binding(7) var<storage, read_write> out_data: array<atomic<u32>>;
fn write_vector(index: u32, words: vec4u) {
  for (var i = 0u; i < 4u; i++) { atomicStore(&out_data[4u * index + i], words[i]); }
}
// Replaces the bits of `mask`, counted from the byte at `at`.
fn write_bits(at: u32, mask: u32, bits: u32) {
  atomicAnd(&out_data[at >> 2u], ~(mask << (8u * (at & 3u))));
  atomicOr(&out_data[at >> 2u], (bits & mask) << (8u * (at & 3u)));
}
fn write_float(at: u32, dtype: u32, x: f32) {
  write_bits(at, select(0xFFFFu, 0xFFFFFFFFu, dtype == F32), to_float(dtype, x));
}
#end
@group(0) @binding(8) var<storage, read_write> aux_data: array<atomic<u32>>;

// A dispatch folds its workgroups into two dimensions, and may have some to spare.
fn workgroup_number(id: vec3u) -> u32 { return id.x + id.y * p.grid_width; }

fn address(a: Array, index: vec4i) -> u32 {
  let steps = a.strides * bitcast<vec4u>(index);
  return a.offset + steps.x + steps.y + steps.z + steps.w;
}

fn row_address(a: Array, slot: Slot, head: i32) -> u32 { return address(a, vec4(slot, head, 0)); }

// The word that holds each address, shifted so that the addressed byte is its lowest.
fn side_bits4(bank: u32, at: vec4u) -> vec4u {
  let i = at >> vec4(2u);
  var words: vec4u;
  if (bank == 1u) {
    words = vec4(side1_word(i.x), side1_word(i.y), side1_word(i.z), side1_word(i.w));
  } else if (bank == 2u) {
    words = vec4(side2[i.x], side2[i.y], side2[i.z], side2[i.w]);
  } else {
    words = vec4(side3[i.x], side3[i.y], side3[i.z], side3[i.w]);
  }
  return words >> (8u * (at & vec4(3u)));
}

fn side_word(bank: u32, index: u32) -> u32 {
  if (bank == 1u) { return side1_word(index); }
  if (bank == 2u) { return side2[index]; }
  return side3[index];
}

fn side_bits(bank: u32, at: u32) -> u32 { return side_word(bank, at >> 2u) >> (8u * (at & 3u)); }

fn integer(a: Array, index: vec4i) -> i32 {
  return bitcast<i32>(side_word(a.bank, address(a, index) >> 2u));
}

fn number(a: Array, index: vec4i) -> f32 {
  return from_float(a.dtype, side_bits(a.bank, address(a, index)));
}

fn logit(a: Array, index: vec4i) -> f32 {
  return from_logit(a.dtype, side_bits(a.bank, address(a, index)));
}

fn entry(index: i32) -> vec4i { return vec4(index, 0, 0, 0); }

// Which binding holds a store's data. It is a constant at every call, so one branch remains.
const IN_Q = 0u;
const IN_K = 1u;
const IN_V = 2u;
const IN_SIDE = 3u;

fn data_word(source: u32, bank: u32, index: u32) -> u32 {
  if (source == IN_Q) { return q_word(index); }
  if (source == IN_K) { return k_word(index); }
  if (source == IN_V) { return v_word(index); }
  return side_word(bank, index);
}

fn data_bits(source: u32, bank: u32, at: u32) -> u32 {
  return data_word(source, bank, at >> 2u) >> (8u * (at & 3u));
}

fn scale_address(s: Store, slot: Slot, head: i32, block: u32) -> u32 {
  let row = u32(slot.x * s.token_count + slot.y);
  let column = u32(head) * s.scales_per_row + block;
  let square = (row >> 7u) * ((s.swizzled_columns + 3u) >> 2u) + (column >> 2u);
  let swizzled = square * 512u + (row & 31u) * 16u + ((row >> 5u) & 3u) * 4u + (column & 3u);
  return select(s.scales.offset + swizzled, address(s.scales, vec4(slot, head, i32(block))),
                s.swizzled_columns == 0u);
}

fn divisor_of(s: Store) -> f32 {
  if (s.divisor.bank == 0u) { return 1.0; }
  return number(s.divisor, entry(0));
}

fn block_bytes(dtype: u32) -> u32 { return select(18u, 34u, dtype == Q8_0); }

// One element in any format and layout, dequantized.
fn element(source: u32, s: Store, slot: Slot, head: i32, channel: u32) -> f32 {
  let dtype = s.data.dtype;
  let row = row_address(s.data, slot, head);
  if (dtype == Q8_0 || dtype == Q4_0) {
    let block = row + (channel >> 5u) * block_bytes(dtype);
    let bits = data_bits(source, s.data.bank,
                         block + 2u + (channel & select(15u, 31u, dtype == Q8_0)));
    let nibble = i32((bits >> ((channel & 16u) >> 2u)) & 15u) - 8;
    let code = select(nibble, bitcast<i32>(bits << 24u) >> 24u, dtype == Q8_0);
    return from_f16_scale(data_bits(source, s.data.bank, block)) * f32(code);
  }
  let narrow = s.scales_per_row * 64u;
  let is_wide = dtype == FP8_BF16 && channel >= narrow;
  let step = select(channel * s.data.strides.w, 2u * channel - narrow, is_wide);
  let bits = data_bits(source, s.data.bank, row + select(step, channel >> 1u, dtype == NVFP4));
  if (dtype <= BF16 || is_wide) { return from_float(select(dtype, BF16, is_wide), bits); }
  let code = select(from_fp8(bits), from_fp4(bits >> (4u * (channel & 1u))), dtype == NVFP4);
  if (s.scales.bank == 0u) { return code; }
  let scale = side_bits(s.scales.bank,
                        scale_address(s, slot, head, channel / s.channels_per_scale));
  if (dtype == NVFP4) {
#if EXACT
    return code * quotient(from_fp8(scale), divisor_of(s));
#else
    return code * (from_fp8(scale) / divisor_of(s));
#end
  }
  let power = scale & 0xFFu;
  let e8m0 = (power << 23u) | select(0u, 1u << 22u, power == 0u || power == 0xFFu);
  return code * bitcast<f32>(select(scale, e8m0, dtype == FP8_BF16));
}
