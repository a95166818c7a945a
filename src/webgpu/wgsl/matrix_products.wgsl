// What the two products of a block share when subgroup matrices compute them. No thread can name
// the elements of a matrix, so factors and products pass through `room`, and the softmax is done in
// the threads' registers.
//
// Factors of f16 have neither the range of bf16 nor the precision of f32. So each row of a factor
// is scaled by a power of two to fill f16's range, and the product is scaled back. With SPLIT a
// factor is the sum of two f16 parts, which together hold 22 bits. RAW caches are f16 already.
#include matrices

const PARTS = 1 + SPLIT;
const SCALES = 1 - F32_FACTORS;
const SCALES_CACHES = SCALES - RAW;
// The vectors of a staged octet, and of a step along a product's inner dimension.
const VECTORS = PARTS + F32_FACTORS;
const STEP = MATRIX_K / FACTORS_PER_VECTOR;

// `room` holds keys or values, and after them probabilities or COLUMNS columns of the output. The
// dot products lie there too, or with OVERLAYS take the place of both. Queries pass through all of
// it. The odd strides spread the rows over the banks.
const STRIDE = VECTORS * WIDTH + 1;
const WEIGHTS_AT = KEYS * STRIDE;
const DOTS_AT = select(WEIGHTS_AT, 0, OVERLAYS == 1);
const DOT_STRIDE = KEYS / 4 + 1;
var<workgroup> room: array<vec4u, ROOM>;
// What undoes the scaling of each staged key, and then of each value.
var<workgroup> cache_scales: array<f32, 2 * KEYS>;

// A subgroup multiplies STRIPS strips of rows by one of COLUMN_SHARES shares of the columns.
const STRIPS = ROWS / MATRIX_M / ROW_SHARES;
const KEYS_EACH = KEYS / GROUPS;

struct Thread {
  @builtin(subgroup_id) subgroup: u32,
  @builtin(subgroup_size) lanes: u32,
  @builtin(subgroup_invocation_id) lane: u32,
}

var<private> subgroup: u32;
// The first key of the latest block whose weights did not fit their scales.
var<workgroup> unfit_block: atomic<i32>;

// A group is four neighbours, which every subgroup has.
fn place_thread(thread: Thread) {
  subgroup = thread.subgroup;
  me = thread.subgroup * thread.lanes + thread.lane;
  group = me / LANES;
  lane = me % LANES;
  if (me == 0u) { atomicStore(&unfit_block, -1); }
}

// A thread's keys come in octets, as its probabilities are staged.
fn own_quad(j: u32) -> u32 { return 2u * (lane + j / 2u * LANES) + j % 2u; }

// The keys that a thread stages. Those of neighbouring groups lie in different banks.
fn staged_key(n: u32) -> u32 {
  return n * GROUPS + (group & ~7u) + (group & 1u) * 4u + ((group >> 1u) & 3u);
}

// Subgroups that are smaller than the adapter's largest outnumber the shares, and repeat them.
fn owns_share() -> bool { return subgroup < ROW_SHARES * COLUMN_SHARES; }
fn strip_row(strip: u32) -> u32 { return (subgroup % ROW_SHARES * STRIPS + strip) * MATRIX_M; }

fn own_column(n: u32) -> u32 {
  return (n * COLUMN_SHARES + subgroup / ROW_SHARES % COLUMN_SHARES) * MATRIX_N;
}

fn dots_at(row: u32, quad: u32) -> u32 { return DOTS_AT + row * DOT_STRIDE + quad; }
fn floats(at: u32) -> vec4f { return bitcast<vec4f>(room[at]); }

// Each row's largest value, or its sum, over all lanes.
fn across_lanes(own: PerRow, adds: bool) -> PerRow {
  var result = own;
#for i EACH
#for round 2
  let other = subgroupShuffleXor(result[i], 1u << round);
  result[i] = select(max(result[i], other), result[i] + other, adds);
#end
#end
  return result;
}

// Powers of two: x brings a magnitude to between 2^14 and 2^15, and y undoes that.
fn scaling_for(magnitude: f32) -> vec2f {
  let exponent = max(magnitude_bits(magnitude) >> 23u, 15u);
  return bitcast<vec2f>(vec2(268u - exponent, exponent - 14u) << vec2(23u));
}

// To f16's 11 bits. `pack2x16float` may round either way, and so is left nothing to round.
fn rounded(x: vec4f) -> vec4f {
  return bitcast<vec4f>((bitcast<vec4u>(x) + 0x1000u) & vec4(0xFFFFE000u));
}

fn packed(x: Octet) -> vec4u {
  return vec4(pack2x16float(x[0].xy), pack2x16float(x[0].zw), pack2x16float(x[1].xy),
              pack2x16float(x[1].zw));
}

// Stages one of a row's `octets`. The low parts follow the row's high parts.
fn stage_octet(row_at: u32, octets: u32, octet: u32, x: Octet) {
#if F32_FACTORS
  room[row_at + 2u * octet] = bitcast<vec4u>(x[0]);
  room[row_at + 2u * octet + 1u] = bitcast<vec4u>(x[1]);
#else
  let high = Octet(rounded(x[0]), rounded(x[1]));
  room[row_at + octet] = packed(high);
#if SPLIT
  room[row_at + octets + octet] = packed(x - high);
#end
#end
}

// A lane's share of a row of queries, keys or values.
alias Share = array<Octet, OCTETS>;

// Returns what undoes the row's scaling.
fn stage_row(row: u32, share: Share) -> f32 {
  var scaling = vec2(1.0);
#if SCALES
  var bits = 0u;
#loop c OCTETS
  bits = max(bits, largest_magnitude_bits(share[c]));
#end
  bits = max(bits, subgroupShuffleXor(bits, 1u));
  bits = max(bits, subgroupShuffleXor(bits, 2u));
  // Beyond this a product could overflow as it is scaled back. NaN and infinity are beyond it too.
  needs_care |= bits >= bitcast<u32>(0x1p100f);
  scaling = scaling_for(bitcast<f32>(bits));
#end
#loop c OCTETS
  stage_octet(row * STRIDE, WIDTH, lane + c * LANES, share[c] * scaling.x);
#end
  return scaling.y;
}

fn quad_scales(first: u32, j: u32) -> vec4f {
  let at = first + 4u * own_quad(j);
  return vec4(cache_scales[at], cache_scales[at + 1u], cache_scales[at + 2u],
              cache_scales[at + 3u]);
}

// A product is the sum of TERMS products of parts. The matrix units may truncate as they add, so
// the small terms come first.
const TERMS = 2 * PARTS - 1;
fn left_part(term: u32) -> u32 { return term % 2u; }
fn right_part(term: u32) -> u32 { return u32(SPLIT == 1 && term == 0u); }

// A thread's share of a block's keys or values, between their loads and their staging.
#if RAW
alias Fetched = array<array<vec4u, OCTETS>, KEYS_EACH>;
#else
alias Fetched = array<Share, KEYS_EACH>;
#end

fn staged_slot(t: Tile, first: i32, n: u32) -> Slot {
  return key_slot(t, t.keys, first + i32(staged_key(n)));
}

// `channels` are those of a row from the first that is staged.
fn stage_cache(t: Tile, first: i32, fetched: ptr<private, Fetched>, channels: u32, scales: u32) {
#loop n KEYS_EACH
#if RAW
  // Absent octets are cleared only now, so that nothing has waited for the loads.
  let is_present = staged_slot(t, first, n).x >= 0;
#loop c OCTETS
  let octet = lane + c * LANES;
  room[staged_key(n) * STRIDE + octet] =
      select(vec4u(), (*fetched)[n][c], is_present && 8u * octet < channels);
#end
#else
  let scale = stage_row(staged_key(n), (*fetched)[n]);
  if (lane == 0u) { cache_scales[scales + staged_key(n)] = scale; }
#end
#end
}
