// Rows from one format into another, with the bytes that core/encode.hpp gives. A thread has one
// piece of a row: the channels that share a scale which depends on them.
#include places

const LARGEST_FP8 = 448.0;
const LARGEST_FLOAT = 0x1.fffffep127f;
const SMALLEST_NORMAL = 0x1p-126f;

// Passing through an integer operation keeps it from being fused with an addition.
fn product(a: f32, b: f32) -> f32 { return bitcast<f32>(bitcast<u32>(a * b) ^ p.zero); }

fn to_fp8(x: f32) -> u32 {
  let magnitude = magnitude_bits(x);
  if (magnitude > INFINITY_BITS) { return 0x7Fu; }
  var bits = 0x7Eu;
  if (magnitude < (121u << 23u)) {
    bits = bitcast<u32>(bitcast<f32>(magnitude) + 16384.0) - (141u << 23u);
  } else if (magnitude < magnitude_bits(LARGEST_FP8)) {
    bits = round_off(magnitude - (120u << 23u), 20u);
  }
  return ((bitcast<u32>(x) >> 24u) & 0x80u) | bits;
}

fn to_fp4(x: f32) -> u32 {
  if (magnitude_bits(x) > INFINITY_BITS) { return 7u; }
  let magnitude = bitcast<f32>(min(magnitude_bits(x), magnitude_bits(6.0)));
  let exponent = bitcast<u32>(max(magnitude, 1.0)) & INFINITY_BITS;
  let sum = bitcast<u32>(magnitude + bitcast<f32>(exponent + (22u << 23u) + 6u));
  return ((sum + (sum >> 22u)) & 7u) | ((bitcast<u32>(x) >> 28u) & 8u);
}

fn fp8_scale(largest: f32) -> f32 {
  return select(clamp(quotient(largest, LARGEST_FP8), SMALLEST_NORMAL, LARGEST_FLOAT), 1.0,
                largest == 0.0);
}

// A piece of a row, and where it goes.
struct Piece { source: Slot, to: Slot, head: i32, position: i32, first: u32, end: u32 }

// As `destination_of` in core/cache_problem.hpp. Where there is none, `to` is NOWHERE.
fn appended(row: Piece) -> Piece {
  var piece = row;
  piece.to = NOWHERE;
  let place = place_of(row.source);
  if (place.position < 0) { return piece; }
  piece.position = place.position;
  var slot = Slot(place.sequence, place.position);
  if (p.page_table.bank != 0u) {
    let size = p.to.token_count;
    slot = Slot(integer(p.page_table, vec4(place.sequence, slot.y / size, 0, 0)), slot.y % size);
  }
  let is_bound = all(slot >= Slot(p.bound_pages.x, p.bound_keys.x)) &&
                 all(slot < Slot(p.bound_pages.y, p.bound_keys.y));
  piece.to = select(NOWHERE, slot, is_bound);
  return piece;
}

// A channel after a key's rotary embedding, or after an output's is undone.
fn channel_of(piece: Piece, channel: u32) -> f32 {
  let start = select(0u, p.source.channels - 2u * p.pairs, p.appends == 0u);
  let within = channel - start;
  let is_turned = within < 2u * p.pairs;
  let step = select(p.pairs, 1u, p.interleaved != 0u);
  let is_second = select(within >= p.pairs, (within & 1u) != 0u, p.interleaved != 0u);
  var x = vec2f();
  for (var n = 0u; n <= u32(is_turned); n++) {
    x[n] = element(IN_Q, p.source, piece.source, piece.head,
                   select(channel + n * step, channel - n * step, is_second));
  }
  // Zeros stay, since padding rows may have any angles.
  if (!is_turned || (p.appends == 0u && all(x == vec2f()))) { return x.x; }
  let pair = i32((within - select(0u, step, is_second)) >> p.interleaved);
  let at = select(vec4(piece.source, pair, 0),
                  vec4(min(piece.position, p.positions - 1), pair, 0, 0), p.appends != 0u);
  let along = product(x.x, number(p.cos, at));
  let across = product(x.y, number(p.sin, at));
  return select(along - across, along + across, is_second == (p.appends != 0u));
}

// The first element of the greatest magnitude, and the greatest magnitude that is finite.
fn extremes_of(piece: Piece) -> vec2f {
  var extreme = 0u;
  var largest = 0u;
  for (var c = piece.first; c < piece.end; c++) {
    let x = channel_of(piece, c);
    if (magnitude_bits(x) > (extreme & 0x7FFFFFFFu)) { extreme = bitcast<u32>(x); }
    if (magnitude_bits(x) < INFINITY_BITS) { largest = max(largest, magnitude_bits(x)); }
  }
  return bitcast<vec2f>(vec2(extreme, largest));
}

fn write_scale_byte(at: u32, bits: u32) {
  atomicAnd(&aux_data[at >> 2u], ~(0xFFu << (8u * (at & 3u))));
  atomicOr(&aux_data[at >> 2u], bits << (8u * (at & 3u)));
}

// Writes the piece's scale if it has one of its own. Returns what its elements are multiplied by,
// or in fp8 divided by.
fn settle_scale(piece: Piece, block_at: u32, extremes: vec2f) -> f32 {
  let dtype = p.to.data.dtype;
  let block = piece.first / p.to.channels_per_scale;
  let at = scale_address(p.to, piece.to, piece.head, block);
  let is_finite = magnitude_bits(extremes.x) < INFINITY_BITS;
  if (dtype == Q8_0 || dtype == Q4_0) {
    let scale = select(extremes.x * -0.125, quotient(extremes.y, 127.0), dtype == Q8_0);
    write_bits(block_at, 0xFFFFu, select(0x7E00u, to_f16(scale), is_finite));
    return select(0.0, quotient(1.0, scale), is_finite && abs(scale) >= SMALLEST_NORMAL);
  }
  if (dtype == NVFP4) {
    let unrounded = product(divisor_of(p.to), product(extremes.y, 1.0 / 6.0));
    let scale = select(0x7Fu, to_fp8(unrounded), is_finite);
    write_scale_byte(at, scale);
    return select(quotient(divisor_of(p.to), from_fp8(scale)), 0.0, scale == 0u);
  }
  if (dtype == FP8_BF16 && block < p.to.scales_per_row) {
    let scale = (bitcast<u32>(max(quotient(extremes.y, LARGEST_FP8), 1e-4)) + 0x7FFFFFu) >> 23u;
    write_scale_byte(at, scale);
    return bitcast<f32>((254u - scale) << 23u);
  }
  if (dtype != FP8 || p.to.scales.bank == 0u) { return 1.0; }
  if (p.fits_scales == 0u) {
    // Zeros stay zeros under a scale of 0.
    let given = bitcast<f32>(side_bits(p.to.scales.bank, at));
    return select(given, 1.0, magnitude_bits(given) == 0u);
  }
  atomicStore(&aux_data[at >> 2u], bitcast<u32>(fp8_scale(extremes.y)));
  return fp8_scale(extremes.y);
}

fn write_channel(row: u32, block_at: u32, c: u32, x: f32, factor: f32) {
  let dtype = p.to.data.dtype;
  let narrow = 64u * p.to.scales_per_row;
  let scaled = product(x, factor);
  // Without a finite reciprocal every code of a block is that of 0.
  let steps = select(scaled, 0.0, factor == 0.0);
  if (dtype == Q8_0) {
    write_bits(block_at + 2u + (c & 31u), 0xFFu, bitcast<u32>(i32(2.0 * steps) - i32(steps)));
  } else if (dtype == Q4_0) {
    let shift = (c & 16u) >> 2u;
    let code = u32(clamp(i32(steps + 8.5), 0, 15));
    write_bits(block_at + 2u + (c & 15u), 15u << shift, code << shift);
  } else if (dtype == NVFP4) {
    write_bits(row + (c >> 1u), 15u << (4u * (c & 1u)), to_fp4(scaled) << (4u * (c & 1u)));
  } else if (dtype == FP8_BF16 && c >= narrow) {
    write_bits(row + 2u * c - narrow, 0xFFFFu, to_bf16(x));
  } else if (dtype == FP8 || dtype == FP8_BF16) {
    write_bits(row + c * p.to.data.strides.w, 0xFFu,
               to_fp8(select(scaled, quotient(x, factor), dtype == FP8)));
  } else {
    write_float(row + c * p.to.data.strides.w, dtype, x);
  }
}

fn finite_magnitude(x: f32) -> f32 {
  return bitcast<f32>(select(0u, magnitude_bits(x), magnitude_bits(x) < INFINITY_BITS));
}

// As in core/value_range.hpp, for a piece that is a whole row.
fn is_lost_to_scale(piece: Piece) -> bool {
  if (p.to.data.dtype == NVFP4) { return finite_magnitude(divisor_of(p.to)) == 0.0; }
  if (p.to.scales.bank == 0u) { return false; }
  let width = p.to.channels_per_scale;
  for (var first = 0u; first < piece.end; first += width) {
    let at = scale_address(p.to, piece.to, piece.head, first / width);
    let scale = side_bits(p.to.scales.bank, at) & 0x7FFFFFFFu;
    if (scale >= INFINITY_BITS) { return true; }
    for (var c = first; c < first + width && scale == 0u; c++) {
      if (magnitude_bits(channel_of(piece, c)) != 0u) { return true; }
    }
  }
  return false;
}

// The rule of core/value_range.hpp, for a piece that is a whole row.
fn is_out_of_range(piece: Piece) -> bool {
  let dtype = p.to.data.dtype;
  var is_strong = false;
  var is_nonzero = false;
  for (var c = piece.first; c < piece.end; c++) {
    var scale = 1.0 / divisor_of(p.to);
    if (p.to.scales.bank != 0u) {
      let at = scale_address(p.to, piece.to, piece.head, c / p.to.channels_per_scale);
      scale = abs(bitcast<f32>(side_bits(p.to.scales.bank, at)));
    }
    let x = finite_magnitude(channel_of(piece, c));
    // WGSL need not know the infinity that stands for no limit.
    if (magnitude_bits(p.most) < INFINITY_BITS && x > p.most * scale) { return true; }
    is_strong |= x >= p.least * scale;
    is_nonzero |= magnitude_bits(x) != 0u;
  }
  if (is_strong || !is_nonzero) { return false; }
  if (dtype == FP8 || dtype == NVFP4) { return true; }
  for (var head = p.heads.x; head < p.heads.y; head++) {
    for (var c = piece.first; c < piece.end; c++) {
      let other = element(IN_Q, p.source, piece.source, head, c);
      if (finite_magnitude(other) >= p.least) { return false; }
    }
  }
  return true;
}

// The steps that fit scales which rows share, the one that writes the rows, and the one whose
// output is the fault word.
const CLEAR = 0u;
const MEASURE = 1u;
const FIT = 2u;
const ENCODE = 3u;
const CHECK = 4u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let n = workgroup_number(id) * THREADS + thread;
  let head = n / p.pieces;
  let token = head / u32(p.heads.y - p.heads.x);
  let outer = token / u32(p.tokens.y - p.tokens.x);
  if (outer >= u32(p.outers.y - p.outers.x)) { return; }
  var piece: Piece;
  piece.source = Slot(p.outers.x + i32(outer), p.tokens.x + i32(token) % (p.tokens.y - p.tokens.x));
  piece.to = piece.source;
  piece.head = p.heads.x + i32(head) % (p.heads.y - p.heads.x);
  piece.first = n % p.pieces * p.piece_channels;
  piece.end = piece.first + p.piece_channels;
  if (p.appends != 0u) { piece = appended(piece); }
  if (piece.to.x < 0) { return; }
  if (p.step == CHECK) {
    let token_number = u32(piece.source.x * p.source.token_count + piece.source.y);
    if (is_lost_to_scale(piece)) {
      atomicMax(&out_data[0], ~((token_number << KIND_BITS) | p.scale_fault));
    } else if (p.checks_range != 0u && is_out_of_range(piece)) {
      atomicMax(&out_data[0], ~((token_number << KIND_BITS) | p.range_fault));
    }
    return;
  }

  var extremes = vec2f();
  if (p.step == MEASURE || (p.step == ENCODE && p.has_own_scales != 0u)) {
    extremes = extremes_of(piece);
  }
  if (p.step != ENCODE) {
    let index = address(p.fitted, vec4(piece.to, piece.head, i32(n % p.pieces))) >> 2u;
    if (p.step == CLEAR) { atomicStore(&aux_data[index], 0u); }
    if (p.step == MEASURE) { atomicMax(&aux_data[index], bitcast<u32>(extremes.y)); }
    if (p.step == FIT) {
      let largest = bitcast<f32>(atomicLoad(&aux_data[index]));
      let global = clamp(quotient(6.0 * LARGEST_FP8, largest), SMALLEST_NORMAL, 0x1p100f);
      let scale = select(fp8_scale(largest), global, p.to.data.dtype == NVFP4 && largest != 0.0);
      atomicStore(&aux_data[index], bitcast<u32>(scale));
    }
    return;
  }
  let row = row_address(p.to.data, piece.to, piece.head);
  let block_at = row + (piece.first >> 5u) * block_bytes(p.to.data.dtype);
  let factor = settle_scale(piece, block_at, extremes);
  for (var c = piece.first; c < piece.end; c++) {
    write_channel(row, block_at, c, channel_of(piece, c), factor);
  }
}
