// The number formats, as core/numbers.hpp defines them.

// Eight adjacent channels.
alias Octet = mat2x4f;

// WGSL need not have an infinity, so a score of -inf is kept as HIDDEN. The one real score with
// those bits is raised to LEAST, which is the next number.
const HIDDEN = -0x1.fffffep127f;
const LEAST = -0x1.fffffcp127f;
const HIDDEN_BITS = 0xFF7FFFFFu;
const INFINITY_BITS = 0x7F800000u;
const MINUS_INFINITY_BITS = 0xFF800000u;
const MINUS_ZERO_BITS = 0x80000000u;

// A compiler may assume that no float is NaN or infinite, so these look at bits.
fn is_hidden(score: f32) -> bool { return bitcast<u32>(score) == HIDDEN_BITS; }
fn are_hidden(scores: vec4f) -> vec4<bool> { return bitcast<vec4u>(scores) == vec4(HIDDEN_BITS); }

fn largest_magnitude_bits(x: Octet) -> u32 {
  const MAGNITUDE = vec4(0x7FFFFFFFu);
  let bits = max(bitcast<vec4u>(x[0]) & MAGNITUDE, bitcast<vec4u>(x[1]) & MAGNITUDE);
  return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

fn from_f16(bits: u32) -> f32 { return unpack2x16float(bits).x; }

// A device may flush f16 subnormals when it unpacks them. Small codes and scales would then read
// as 0, so they are decoded as integers.
fn from_f16_scale(bits: u32) -> f32 {
  let subnormal = bitcast<u32>(f32(bits & 0x3FFu) * 0x1p-24f) | ((bits & 0x8000u) << 16u);
  return select(from_f16(bits), bitcast<f32>(subnormal), (bits & 0x7C00u) == 0u);
}

fn from_fp8(bits: u32) -> f32 {
  let code = bits & 0x7Fu;
  let finite = select((code << 20u) + (120u << 23u), bitcast<u32>(f32(code) * 0x1p-9f), code < 8u);
  return bitcast<f32>(((bits & 0x80u) << 24u) | select(finite, 0x7FC00000u, code == 0x7Fu));
}

fn from_fp4(bits: u32) -> f32 {
  let code = bits & 7u;
  let magnitude = select((code << 22u) + (126u << 23u), code * (126u << 23u), code < 2u);
  return bitcast<f32>(((bits & 8u) << 28u) | magnitude);
}

// An f32, f16 or bf16 from the low bits.
fn from_float(dtype: u32, bits: u32) -> f32 {
  return select(bitcast<f32>(select(bits, bits << 16u, dtype == BF16)), from_f16(bits),
                dtype == F16);
}

// A bias, a sink or a log-sum-exp, which may be -inf.
fn from_logit(dtype: u32, bits: u32) -> f32 {
  let hidden = select(select(MINUS_INFINITY_BITS, 0xFF800000u, dtype == BF16), 0xFC000000u,
                      dtype == F16);
  if (select(bits << 16u, bits, dtype == F32) == hidden) { return HIDDEN; }
  let x = from_float(dtype, bits);
  return select(x, LEAST, bitcast<u32>(x) == HIDDEN_BITS);
}

fn halves(a: u32, b: u32) -> vec4f { return vec4(unpack2x16float(a), unpack2x16float(b)); }

fn brain_halves(a: u32, b: u32) -> vec4f {
  return bitcast<vec4f>(vec4(a << 16u, a & 0xFFFF0000u, b << 16u, b & 0xFFFF0000u));
}

fn magnitude_bits(x: f32) -> u32 { return bitcast<u32>(x) & 0x7FFFFFFFu; }

// Drops the low bits, rounding to nearest with ties to even.
fn round_off(x: u32, bits: u32) -> u32 {
  return (x + (1u << (bits - 1u)) - 1u + ((x >> bits) & 1u)) >> bits;
}

// pack2x16float may round either way.
fn to_f16(x: f32) -> u32 {
  let magnitude = magnitude_bits(x);
  let subnormal = bitcast<u32>(bitcast<f32>(magnitude) + 0.5) - 0x3F000000u;
  let normal = round_off(magnitude - (112u << 23u), 13u);
  let finite = select(subnormal, normal, magnitude >= (113u << 23u));
  let beyond = select(0x7C00u, 0x7E00u, magnitude > INFINITY_BITS);
  return ((bitcast<u32>(x) >> 16u) & 0x8000u) | select(finite, beyond, magnitude >= (143u << 23u));
}

fn to_bf16(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  return select(round_off(bits, 16u), (bits >> 16u) | 0x40u, magnitude_bits(x) > INFINITY_BITS);
}

fn to_float(dtype: u32, x: f32) -> u32 {
  return select(select(bitcast<u32>(x), to_f16(x), dtype == F16), to_bf16(x), dtype == BF16);
}

// a / b, correctly rounded where all three are normal. WGSL's own may be 2.5 places off.
fn quotient(a: f32, b: f32) -> f32 {
  let bits = vec2(magnitude_bits(a), magnitude_bits(b));
  let exponents = bits >> vec2(23u);
  var rest = (bits.x & 0x7FFFFFu) | 0x800000u;
  let divisor = (bits.y & 0x7FFFFFu) | 0x800000u;
  let is_small = u32(rest < divisor);
  let exponent = exponents.x + 127u - exponents.y - is_small;
  if (any(vec3(exponents, exponent) - 1u >= vec3(254u))) { return a / b; }
  rest <<= is_small;
  var digits = 0u;
  for (var step = 0u; step < 4u; step++) {
    digits = (digits << 7u) + rest / divisor;
    rest = (rest % divisor) << 7u;
  }
  digits = (digits << 7u) + rest / divisor;
  let rounded = round_off(digits | u32(rest % divisor != 0u), 5u);
  let sign_bit = (bitcast<u32>(a) ^ bitcast<u32>(b)) & 0x80000000u;
  return bitcast<f32>(sign_bit | (((exponent - 1u) << 23u) + rounded));
}
