// Every access to device and threadgroup memory, and numbers as they are packed there.
#pragma once

#include "shader/kernels/arguments.h"

// A software model defines this to check and count the accesses.
#ifndef FOVEAL_ACCESS
#define FOVEAL_ACCESS(at, bytes, writes)
#endif

namespace kernels {

/// Its element type differs from `Address`'s, so the two overload without address spaces too.
using Shared = threadgroup char*;

/// Who runs the code. `index` and `count` are within the threadgroup.
struct Thread {
  int group;
  int index;
  int count;
  int simdgroup;
  int lane;
  Shared memory;
};

template <class T>
FOVEAL_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FOVEAL_INLINE T max(T a, T b) {
  return a < b ? b : a;
}

/// Gives `low` if `high < low`.
template <class T>
FOVEAL_INLINE T clamp(T x, T low, T high) {
  return max(min(x, high), low);
}

FOVEAL_INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <class T>
FOVEAL_INLINE T load(Address at) {
  FOVEAL_ACCESS(at, sizeof(T), false);
  return *reinterpret_cast<device T*>(at);
}

template <class T>
FOVEAL_INLINE T load(Shared at) {
  FOVEAL_ACCESS(at, sizeof(T), false);
  return *reinterpret_cast<threadgroup T*>(at);
}

template <class T>
FOVEAL_INLINE void store(Address at, T value) {
  FOVEAL_ACCESS(at, sizeof(T), true);
  *reinterpret_cast<device T*>(at) = value;
}

template <class T>
FOVEAL_INLINE void store(Shared at, T value) {
  FOVEAL_ACCESS(at, sizeof(T), true);
  *reinterpret_cast<threadgroup T*>(at) = value;
}

/// An element type's size and bits.
template <class T>
struct Number {
  FOVEAL_CONSTANT int kBytes = 2;
  FOVEAL_CONSTANT Format kFormat = is_same<T, half>::value ? Format::f16 : Format::bf16;
  using Bits = ushort;

  static FOVEAL_INLINE float from(uint bits) { return float(as_type<T>(ushort(bits))); }
  static FOVEAL_INLINE Bits to(float x) { return as_type<ushort>(T(x)); }
};

template <>
struct Number<float> {
  FOVEAL_CONSTANT int kBytes = 4;
  FOVEAL_CONSTANT Format kFormat = Format::f32;
  using Bits = uint;

  static FOVEAL_INLINE float from(uint bits) { return as_type<float>(bits); }
  static FOVEAL_INLINE Bits to(float x) { return as_type<uint>(x); }
};

template <class T>
FOVEAL_INLINE float load_number(Address at) {
  return Number<T>::from(load<typename Number<T>::Bits>(at));
}

/// `Count` adjacent elements, which move in the widest accesses and are aligned for those.
template <class T, int Count>
struct Packed {
  FOVEAL_CONSTANT int kPerWord = 4 / Number<T>::kBytes;
  FOVEAL_CONSTANT int kWords = Count / kPerWord;

  uint words[kWords];

  FOVEAL_INLINE uint bits(int i) const {
    return typename Number<T>::Bits(words[i / kPerWord] >> i % kPerWord * 16);
  }
  /// Elements are set in rising order.
  FOVEAL_INLINE void set_bits(int i, uint bits) {
    words[i / kPerWord] = i % kPerWord == 0 ? bits : words[i / kPerWord] | bits << 16;
  }
  FOVEAL_INLINE float get(int i) const { return Number<T>::from(bits(i)); }
  FOVEAL_INLINE void set(int i, float x) { set_bits(i, Number<T>::to(x)); }

  template <class Pointer>
  FOVEAL_INLINE void read(Pointer at) {
    if (kWords == 1) words[0] = load<uint>(at);
    if (kWords == 2) {
      const uint2 two = load<uint2>(at);
      FOVEAL_UNROLL
      for (int i = 0; i < kWords; ++i) words[i] = two[i % 2];
    }
    FOVEAL_UNROLL
    for (int first = 0; first + 4 <= kWords; first += 4) {
      const uint4 four = load<uint4>(at + first * 4);
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) words[first + i] = four[i];
    }
  }

  template <class Pointer>
  FOVEAL_INLINE void write(Pointer at) const {
    if (kWords == 1) store(at, words[0]);
    if (kWords == 2) store(at, uint2{words[0], words[kWords - 1]});
    FOVEAL_UNROLL
    for (int i = 0; i + 4 <= kWords; i += 4) {
      store(at + i * 4, uint4{words[i], words[i + 1], words[i + 2], words[i + 3]});
    }
  }
};

}  // namespace kernels
