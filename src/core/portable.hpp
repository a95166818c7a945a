// What lets one header serve host code and kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#if defined(__CUDACC__) || defined(__HIP__)
#define FOVEAL_SHARED __host__ __device__ __forceinline__
#else
#define FOVEAL_SHARED inline
#endif

namespace foveal {

using std::int32_t;
using std::int64_t;
using std::size_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

template <class T>
FOVEAL_SHARED constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
FOVEAL_SHARED constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

/// Unlike std::clamp this is defined when `high < low`, and gives `low`.
template <class T>
FOVEAL_SHARED constexpr T clamp(T x, T low, T high) {
  const T capped = x < high ? x : high;
  return capped < low ? low : capped;
}

template <class To, class From>
FOVEAL_SHARED To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
  return to;
}

/// Host arrays may have any alignment. Device arrays are aligned to their element.
template <class T>
FOVEAL_SHARED T load(const std::byte* from) {
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
  return *reinterpret_cast<const T*>(from);
#else
  T value;
  memcpy(&value, from, sizeof(T));
  return value;
#endif
}

template <class T>
FOVEAL_SHARED void store(std::byte* to, T value) {
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
  *reinterpret_cast<T*>(to) = value;
#else
  memcpy(to, &value, sizeof(T));
#endif
}

}  // namespace foveal
