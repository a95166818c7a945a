// The f32 matrix product. Every element is summed in the same order, whatever block it falls in.
#pragma once

#include <array>
#include <utility>

#include "cpu/kernels/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// A block of the result stays in registers, beside a row of B and an element of A.
inline constexpr int kBlockRows = 6;
inline constexpr int kBlockVectors = kRegisters / 8;

/// C = A B, or C += A B.
struct Product {
  Matrix a;
  Matrix b;
  Matrix c;
  int depth = 0;
  bool accumulate = false;
  /// Between the columns of A, so that it can be read transposed.
  int64_t a_step = 1;
};

template <int Rows, int Vectors>
void multiply_block(const Product& product, int row, int column) {
  Vec sums[Rows][Vectors];
  for (auto& sums_of_row : sums) {
    for (Vec& sum : sums_of_row) sum = zero();
  }
  Matrix a = product.a.from(row);
  const float* b = product.b[0] + column;
  HWY_UNROLL(4)
  for (int k = product.depth; k > 0; --k, a.data += product.a_step, b += product.b.stride) {
    Vec right[Vectors];
    for (int64_t v = 0; v < Vectors; ++v) right[v] = get(b + v * kLanes);
    for (int r = 0; r < Rows; ++r) {
      const Vec left = splat(*a[r]);
      for (int v = 0; v < Vectors; ++v) sums[r][v] = hn::MulAdd(left, right[v], sums[r][v]);
    }
  }
  const Matrix c = product.c.from(row, column);
  if (product.accumulate) {
    for (int r = 0; r < Rows; ++r) {
      for (int64_t v = 0; v < Vectors; ++v) sums[r][v] += get(c[r] + v * kLanes);
    }
  }
  for (int r = 0; r < Rows; ++r) {
    for (int64_t v = 0; v < Vectors; ++v) put(c[r] + v * kLanes, sums[r][v]);
  }
}

template <int... Shape>
constexpr auto block_table(std::integer_sequence<int, Shape...> /*shapes*/) {
  return std::array{&multiply_block<Shape / kBlockVectors + 1, Shape % kBlockVectors + 1>...};
}

/// `columns` is rounded up to whole vectors. A strip of B stays in the level 1 cache for all rows.
inline void multiply(const Product& product, int rows, int columns) {
  static constexpr auto kBlocks =
      block_table(std::make_integer_sequence<int, kBlockRows * kBlockVectors>());
  for (int column = 0; column < columns; column += kBlockVectors * kLanes) {
    const int vectors = std::min(kBlockVectors, ceil_div(columns - column, kLanes));
    for (int row = 0, count = 0; row < rows; row += count) {
      // Two middling blocks hide the latency of their sums better than a full and a small one.
      const int left = rows - row;
      count = left <= kBlockRows ? left : std::min(kBlockRows, (left + 1) / 2);
      kBlocks[(count - 1) * kBlockVectors + vectors - 1](product, row, column);
    }
  }
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
