// Vectors of the instruction set that the including file chose, and the operations on them that
// Highway lacks. Only code between HWY_BEFORE_NAMESPACE and HWY_AFTER_NAMESPACE uses that set, and
// it has a namespace of its own, so the linker cannot lend it to a CPU without the instructions.
#pragma once

#define HWY_COMPILE_ONLY_STATIC
#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cmath>

#include "cpu/workspace.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr int kLanes = HWY_MAX_BYTES / sizeof(float);
inline constexpr int kRegisters = HWY_ARCH_ARM_A64 || kLanes == 16 ? 32 : 16;

using Floats = hn::FixedTag<float, kLanes>;
using Ints = hn::FixedTag<int32_t, kLanes>;
using Vec = hn::Vec<Floats>;
using IntVec = hn::Vec<Ints>;

HWY_INLINE Vec zero() { return hn::Zero(Floats()); }
HWY_INLINE Vec splat(float x) { return hn::Set(Floats(), x); }
HWY_INLINE IntVec splat_int(int32_t x) { return hn::Set(Ints(), x); }
HWY_INLINE Vec get(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void put(float* to, Vec x) { hn::StoreU(x, Floats(), to); }
HWY_INLINE IntVec bits_of(Vec x) { return hn::BitCast(Ints(), x); }
HWY_INLINE Vec from_bits(IntVec bits) { return hn::BitCast(Floats(), bits); }
HWY_INLINE float sum_of(Vec x) { return hn::GetLane(hn::SumOfLanes(Floats(), x)); }
HWY_INLINE float max_of(Vec x) { return hn::GetLane(hn::MaxOfLanes(Floats(), x)); }

/// `first`, `first + 1` and so on.
HWY_INLINE IntVec counting_from(int first) {
  static constexpr int32_t kSteps[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return hn::LoadU(Ints(), kSteps) + splat_int(first);
}

/// The keys of the whole vectors that cover `keys`.
HWY_INLINE KeyRange whole_vectors(KeyRange keys) {
  return {keys.lo & -kLanes, (keys.hi + kLanes - 1) & -kLanes};
}

/// `kLanes` elements of type T, at any alignment.
template <class T>
HWY_INLINE auto get_as(const std::byte* from) {
  const hn::FixedTag<uint8_t, kLanes * sizeof(T)> bytes;
  return hn::BitCast(hn::FixedTag<T, kLanes>(),
                     hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(from)));
}

template <class V>
HWY_INLINE void put_bytes(std::byte* to, V x) {
  const hn::Repartition<uint8_t, hn::DFromV<V>> bytes;
  hn::StoreU(hn::BitCast(bytes, x), bytes, reinterpret_cast<uint8_t*>(to));
}

HWY_INLINE void prefetch(const std::byte* from, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += kCacheLine) hwy::Prefetch(from + offset);
}

/// exp(x) = power * (1 + fraction * slope), to a relative 1e-7.
struct Exponential {
  Vec power;
  Vec fraction;
  Vec slope;
};

/// For x below 88. From -88 down the power is exactly 0, and NaN stays NaN.
HWY_INLINE Exponential split_exponential(Vec x) {
  const Vec floor = splat(-88);
  // On x86 a maximum with NaN is its second operand.
  x = HWY_ARCH_X86 ? hn::Max(floor, x) : hn::IfThenElse(x < floor, floor, x);
  // Adding this rounds to a whole number, and leaves it with the exponent's bias in the low bits.
  const Vec rounder = splat(0x1.8p23F + 127);
  const Vec rounded = hn::MulAdd(x, splat(kLog2E), rounder);
  const Vec fraction = hn::MulAdd(x, splat(kLog2E), rounder - rounded);
  Vec slope = hn::MulAdd(fraction, splat(0.0013264727F), splat(0.009671513F));
  slope = hn::MulAdd(fraction, slope, splat(0.055507336F));
  slope = hn::MulAdd(fraction, slope, splat(0.24022242F));
  slope = hn::MulAdd(fraction, slope, splat(0.693147F));
  return {from_bits(hn::ShiftLeft<23>(bits_of(rounded))), fraction, slope};
}

HWY_INLINE Vec exp(Vec x) {
  const auto [power, fraction, slope] = split_exponential(x);
  return power * hn::MulAdd(fraction, slope, splat(1));
}

/// Through exp(x) - 1, which keeps its relative accuracy near 0.
HWY_INLINE Vec tanh(Vec x) {
  const auto [power, fraction, slope] = split_exponential(hn::Abs(x) * splat(-2));
  const Vec less_one = hn::MulAdd(power * fraction, slope, power - splat(1));
  return hn::CopySign(less_one / (less_one + splat(2)), x);
}

/// Transposes the 4 x 4 matrix in each 128 bits of four vectors.
HWY_INLINE void transpose_quads(Vec (&x)[4]) {
  const Floats d;
  const Vec low02 = hn::InterleaveLower(d, x[0], x[2]);
  const Vec low13 = hn::InterleaveLower(d, x[1], x[3]);
  const Vec high02 = hn::InterleaveUpper(d, x[0], x[2]);
  const Vec high13 = hn::InterleaveUpper(d, x[1], x[3]);
  x[0] = hn::InterleaveLower(d, low02, low13);
  x[1] = hn::InterleaveUpper(d, low02, low13);
  x[2] = hn::InterleaveLower(d, high02, high13);
  x[3] = hn::InterleaveUpper(d, high02, high13);
}

/// Four floats from every fourth row, side by side.
template <int Lanes = kLanes>
HWY_INLINE auto get_quads(const float* from, int64_t stride) {
  const hn::FixedTag<float, Lanes> d;
  if constexpr (Lanes == 4) {
    return hn::LoadU(d, from);
  } else {
    return hn::Combine(d, get_quads<Lanes / 2>(from + Lanes / 2 * stride, stride),
                       get_quads<Lanes / 2>(from, stride));
  }
}

/// Four adjacent columns of `kLanes` rows.
HWY_INLINE void get_columns(const float* from, int64_t stride, Vec (&columns)[4]) {
  for (int i = 0; i < 4; ++i) columns[i] = get_quads(from + i * stride, stride);
  transpose_quads(columns);
}

/// Transposes `kLanes` rows. `columns` is rounded up to a multiple of 4.
HWY_INLINE void transpose(Matrix from, int columns, Matrix to) {
  for (int c = 0; c < columns; c += 4) {
    Vec x[4];
    get_columns(from[0] + c, from.stride, x);
    for (int i = 0; i < 4; ++i) put(to[c + i], x[i]);
  }
}

/// Lane i is the sum of the i-th of `kLanes` adjacent vectors.
HWY_INLINE Vec sum_each(const float* vectors) {
  Vec x[4];
  for (int64_t i = 0; i < 4; ++i) {
    x[i] = get_quads(vectors + i * kLanes, kLanes);
    for (int c = 4; c < kLanes; c += 4) x[i] += get_quads(vectors + i * kLanes + c, kLanes);
  }
  transpose_quads(x);
  return (x[0] + x[1]) + (x[2] + x[3]);
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
