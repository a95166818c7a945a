// As much of the Metal Shading Language as the kernels use, on the model. Include it last.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <type_traits>
#include <utility>

#include "core/numbers.hpp"
#include "shader/module.hpp"

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned;
using ulong = unsigned long;
using uint2 [[gnu::vector_size(8)]] = uint;
using uint4 [[gnu::vector_size(16)]] = uint;
using ulong2 [[gnu::vector_size(16)]] = ulong;
using half = _Float16;

struct bfloat {
  ushort bits;

  bfloat() = default;
  explicit bfloat(float x) : bits(foveal::to_bf16(x)) {}
  explicit operator float() const { return foveal::from_bf16(bits); }
};

template <class To, class From>
To as_type(From from) {
  return std::bit_cast<To>(from);
}

namespace metal {

namespace model = foveal::model;

using std::exp2;
using std::fabs;
using std::fma;
using std::is_same;
using std::log2;

inline float fmax(float a, float b) { return a > b || std::isnan(b) ? a : b; }

enum class mem_flags { mem_threadgroup, mem_device };
inline void threadgroup_barrier(mem_flags, int line = __builtin_LINE()) { model::barrier(line); }

inline bool simd_any(bool condition, int line = __builtin_LINE()) {
  return model::ballot(condition, line) != 0;
}

inline int simd_broadcast_first(int x, int line = __builtin_LINE()) {
  return static_cast<int>(model::shuffle(x, 0, line));
}

template <class T>
T simd_shuffle_xor(T x, ushort mask, int line = __builtin_LINE()) {
  return as_type<T>(model::shuffle(as_type<uint>(x), model::current.lane ^ mask, line));
}

using atomic_uint = uint;
enum memory_order { memory_order_relaxed };
inline void atomic_fetch_max_explicit(atomic_uint* at, uint x, memory_order) {
  *at = std::max(*at, x);
}
inline uint atomic_exchange_explicit(atomic_uint* at, uint x, memory_order) {
  return std::exchange(*at, x);
}

/// The lane that holds each pair of columns of each row, as MLX's kernels and metal-flash-attention
/// have it.
inline constexpr int kLaneOfPair[8][4] = {{0, 1, 8, 9},     {2, 3, 10, 11},   {4, 5, 12, 13},
                                          {6, 7, 14, 15},   {16, 17, 24, 25}, {18, 19, 26, 27},
                                          {20, 21, 28, 29}, {22, 23, 30, 31}};

/// The index of each lane's first element, in row-major order.
inline constexpr std::array<int, 32> kFirstElement = [] {
  std::array<int, 32> first{};
  for (int pair = 0; pair < 32; ++pair) first[kLaneOfPair[pair / 4][pair % 4]] = 2 * pair;
  return first;
}();

/// Each lane has its two elements. After a load or a meeting, lane 0 has all of them too.
template <class T, int Columns, int Rows>
class simdgroup_matrix {
  static_assert(Columns == 8 && Rows == 8);

 public:
  simdgroup_matrix() {}  // NOLINT: zeroing `whole_` would take longer than using it.
  simdgroup_matrix(const simdgroup_matrix& other) { *this = other; }
  simdgroup_matrix& operator=(const simdgroup_matrix& other) {
    own_ = other.own_;
    is_whole_ = other.is_whole_;
    if (is_whole_ && model::current.lane == 0) whole_ = other.whole_;
    return *this;
  }

  std::array<T, 2>& thread_elements() {
    is_whole_ = false;
    return own_;
  }
  [[nodiscard]] const std::array<T, 2>& thread_elements() const { return own_; }

  [[gnu::always_inline]] void load(const T* from, ulong row_step, ulong column_step) {
    model::agree(reinterpret_cast<ulong>(from) + row_step);
    if (model::current.lane == 0) read(from, row_step, column_step, whole_);
    const ulong first = kFirstElement[model::current.lane];
    from += first / 8 * row_step + first % 8 * column_step;
    own_ = {from[0], from[column_step]};
    is_whole_ = true;
  }

  /// For lane 0 to read. Every lane calls this.
  [[gnu::always_inline]] const model::Matrix8x8& whole() const {
    if (!is_whole_) gather();
    return whole_;
  }

  static void apply(const auto& lane) {
    for (int i = 0; i < 32; ++i) {
      for (int n = 0; n < 2; ++n) lane(0).whole_[kFirstElement[i] + n] = float(lane(i).own_[n]);
    }
  }

 private:
  [[gnu::noinline]] static void read(const T* from, ulong row_step, ulong column_step,
                                     model::Matrix8x8& to) {
    for (const T* corner : {from, from + 7 * (row_step + column_step)}) {
      model::access(reinterpret_cast<const char*>(corner), sizeof(T), false);
    }
    for (int row = 0; row < 8; ++row) {
#pragma GCC unroll 8
      for (int c = 0; c < 8; ++c) to[row * 8 + c] = float(from[row * row_step + c * column_step]);
    }
  }

  [[gnu::noinline]] void gather() const {
    model::collective({"a matrix product", 0}, const_cast<simdgroup_matrix&>(*this));
    is_whole_ = true;
  }

  std::array<T, 2> own_{};
  mutable bool is_whole_ = false;
  model::Matrix8x8 whole_;
};

template <class T>
[[gnu::always_inline]] inline void simdgroup_load(simdgroup_matrix<T, 8, 8>& matrix, const T* from,
                                                  ulong elements_per_row, ulong2 origin,
                                                  bool transposes) {
  from += origin[1] * elements_per_row + origin[0];
  transposes ? matrix.load(from, 1, elements_per_row) : matrix.load(from, elements_per_row, 1);
}

[[gnu::noinline]] inline void record_product(const model::Matrix8x8& left,
                                             const model::Matrix8x8& right) {
  using Row [[gnu::vector_size(32)]] = float;
  const auto rows = std::bit_cast<std::array<std::array<float, 8>, 8>>(right);
  model::Matrix8x8& product = model::current.tape.emplace_back();
  for (size_t row = 0; row < 8; ++row) {
    Row sums{};
#pragma GCC unroll 8
    for (size_t k = 0; k < 8; ++k) sums += left[row * 8 + k] * __builtin_bit_cast(Row, rows[k]);
    std::memcpy(&product[row * 8], &sums, sizeof(sums));
  }
}

template <class A, class B>
[[gnu::always_inline]] inline void simdgroup_multiply_accumulate(
    simdgroup_matrix<float, 8, 8>& d, const simdgroup_matrix<A, 8, 8>& a,
    const simdgroup_matrix<B, 8, 8>& b, const simdgroup_matrix<float, 8, 8>& c) {
  const model::Matrix8x8& left = a.whole();
  const model::Matrix8x8& right = b.whole();
  if (model::current.lane == 0) record_product(left, right);
  const float* own = &model::replay()[kFirstElement[model::current.lane]];
  d.thread_elements() = {c.thread_elements()[0] + own[0], c.thread_elements()[1] + own[1]};
}

}  // namespace metal

#define device
#define constant
#define threadgroup
#define thread
#define FOVEAL_AT_MOST_256_THREADS
#define FOVEAL_FIRST_MEMORY
