// Vectors of the instruction set that the including file chose, and the operations on them that
// Highway lacks. Only code between HWY_BEFORE_NAMESPACE and HWY_AFTER_NAMESPACE uses that set, and
// it has a namespace of its own, so the linker cannot lend it to a CPU without the instructions.
#pragma once

#define HWY_COMPILE_ONLY_STATIC
#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/workspace.hpp"

/// Before a loop over an array of vectors, so that the array stays in registers.
#define FOVEAL_UNROLL HWY_UNROLL(16)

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

/// Keeps a vector in a register, and its value from the compiler. As an operand in memory it would
/// be loaded for each use.
HWY_INLINE Vec held(Vec x) {
#if HWY_ARCH_X86
  asm("" : "+v"(x.raw));
#endif
  return x;
}

/// Hides a value from the compiler, which would otherwise move scalars through the vector units.
template <class T>
HWY_INLINE T opaque(T x) {
  asm volatile("" : "+r"(x));
  return x;
}

/// Returns the first row, and moves on to the next. Left to itself, the compiler would keep an
/// address for each row of an unrolled loop, more than there are registers.
HWY_INLINE float* next_row(Matrix& rows) {
  float* row = std::exchange(rows.data, rows.data + rows.stride);
  asm("" : "+r"(rows.data));
  return row;
}

/// `first`, `first + 1` and so on.
HWY_INLINE IntVec counting_from(int first) {
  static constexpr int32_t kSteps[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return hn::LoadU(Ints(), kSteps) + splat_int(first);
}

/// The whole blocks of `size` keys, a power of 2, that cover `keys`.
HWY_INLINE KeyRange whole_blocks(KeyRange keys, int size) {
  return {keys.lo & -size, (keys.hi + size - 1) & -size};
}
HWY_INLINE KeyRange whole_vectors(KeyRange keys) { return whole_blocks(keys, kLanes); }

/// `Count` elements of type T, at any alignment.
template <class T, int Count = kLanes>
HWY_INLINE auto get_as(const std::byte* from) {
  const hn::FixedTag<uint8_t, Count * sizeof(T)> bytes;
  return hn::BitCast(hn::FixedTag<T, Count>(),
                     hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(from)));
}

template <class V>
HWY_INLINE void put_bytes(std::byte* to, V x) {
  const hn::Repartition<uint8_t, hn::DFromV<V>> bytes;
  hn::StoreU(hn::BitCast(bytes, x), bytes, reinterpret_cast<uint8_t*>(to));
}

HWY_INLINE void scale_floats(float* x, int count, float factor) {
  int c = 0;
  for (; c + kLanes <= count; c += kLanes) put(x + c, get(x + c) * splat(factor));
  for (; c < count; ++c) x[c] *= factor;
}

HWY_INLINE void clear_vectors(float* x, int count) {
  // The compiler would make a `memset` of this, which takes longer to start than a row to write.
  const Vec zeros = held(zero());
  for (int c = 0; c < count; c += kLanes) put(x + c, zeros);
}

/// Replaces each NaN and infinity by 0, in whole vectors.
HWY_INLINE void clear_non_finite(float* x, int count) {
  for (int c = 0; c < count; c += kLanes) {
    put(x + c, hn::IfThenElseZero(hn::IsFinite(get(x + c)), get(x + c)));
  }
}

/// While it lives, results too small for a normal f32 are 0. Intel's cores take a hundred times as
/// long to produce a subnormal, and the probabilities of distant keys would make many.
class FlushToZero {
#if HWY_ARCH_X86
 public:
  FlushToZero() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  FlushToZero(const FlushToZero&) = delete;
  ~FlushToZero() { _mm_setcsr(saved_); }

 private:
  unsigned saved_ = _mm_getcsr();
#endif
};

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

#if HWY_TARGET == HWY_AVX3
/// Transposes the 128-bit parts of four vectors.
HWY_INLINE void transpose_parts(Vec (&x)[4]) {
  const auto even = [](Vec a, Vec b) HWY_ATTR {
    return Vec{_mm512_maskz_shuffle_f32x4(0xFFFF, a.raw, b.raw, 0x88)};
  };
  const auto odd = [](Vec a, Vec b) HWY_ATTR {
    return Vec{_mm512_maskz_shuffle_f32x4(0xFFFF, a.raw, b.raw, 0xDD)};
  };
  const Vec evens[] = {even(x[0], x[1]), even(x[2], x[3])};
  const Vec odds[] = {odd(x[0], x[1]), odd(x[2], x[3])};
  x[0] = even(evens[0], evens[1]);
  x[1] = even(odds[0], odds[1]);
  x[2] = odd(evens[0], evens[1]);
  x[3] = odd(odds[0], odds[1]);
}

/// Transposes `kLanes` rows. `columns` is rounded up to whole vectors. Each is loaded once, as 16
/// rows of a cache often share one set of the level 1 cache.
HWY_INLINE void transpose(Matrix from, int columns, Matrix to) {
  for (int c = 0; c < columns; c += kLanes) {
    Matrix source = from.from(0, c);
    Vec x[4][4];
    FOVEAL_UNROLL
    for (int group = 0; group < 4; ++group) {
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) x[group][i] = get(next_row(source));
      transpose_quads(x[group]);
    }
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      Vec parts[] = {x[0][i], x[1][i], x[2][i], x[3][i]};
      transpose_parts(parts);
      FOVEAL_UNROLL
      for (int part = 0; part < 4; ++part) x[part][i] = parts[part];
    }
    FOVEAL_UNROLL
    for (int i = 0; i < kLanes; ++i) put(next_row(to), x[i / 4][i % 4]);
  }
}
#else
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

/// Transposes `kLanes` rows. `columns` is rounded up to a multiple of 4.
HWY_INLINE void transpose(Matrix from, int columns, Matrix to) {
  for (int c = 0; c < columns; c += 4) {
    Vec x[4];
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) x[i] = get_quads(from[i] + c, from.stride);
    transpose_quads(x);
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) put(to[c + i], x[i]);
  }
}
#endif

struct Sum {
  template <class V>
  HWY_INLINE static V of(V a, V b) {
    return a + b;
  }
};
struct Largest {
  template <class V>
  HWY_INLINE static V of(V a, V b) {
    return hn::Max(a, b);
  }
};

/// Combines the 128-bit parts of a vector.
template <class Operation, int Lanes = kLanes, class V>
HWY_INLINE auto reduce_quads(V x) {
  if constexpr (Lanes == 4) {
    return x;
  } else {
    const hn::FixedTag<float, Lanes / 2> half;
    return reduce_quads<Operation, Lanes / 2>(
        Operation::of(hn::LowerHalf(half, x), hn::UpperHalf(half, x)));
  }
}

/// Combines the four lanes in each 128 bits of four vectors, and puts the results side by side
/// there.
template <class Operation>
HWY_INLINE Vec reduce_within_quads(const Vec* x) {
  const Floats d;
  const Vec even =
      Operation::of(hn::InterleaveLower(d, x[0], x[2]), hn::InterleaveUpper(d, x[0], x[2]));
  const Vec odd =
      Operation::of(hn::InterleaveLower(d, x[1], x[3]), hn::InterleaveUpper(d, x[1], x[3]));
  return Operation::of(hn::InterleaveLower(d, even, odd), hn::InterleaveUpper(d, even, odd));
}

/// Combines the lanes of each of four vectors, and stores the four results.
template <class Operation>
HWY_INLINE void put_reduced(float* to, const Vec* x) {
  const Vec all = reduce_within_quads<Operation>(x);
  hn::StoreU(reduce_quads<Operation>(all), hn::FixedTag<float, 4>(), to);
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
