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
/// Blocks of half the width have room for more rows.
inline constexpr int kNarrowBlockRows = 8;

constexpr int most_block_rows(int vectors) {
  return 2 * vectors <= kBlockVectors ? kNarrowBlockRows : kBlockRows;
}

/// C = A B, or C += A B.
struct Product {
  Matrix a;
  Matrix b;
  Matrix c;
  int depth = 0;
  bool accumulate = false;
};

struct FloatStep {
  HWY_INLINE static Vec multiply_add(Vec a, Vec b, Vec sum) { return hn::MulAdd(a, b, sum); }
};

template <class Step, int Rows, int Vectors>
void multiply_block(const Product& product, int row, int column) {
  Vec sums[Rows * Vectors];
  FOVEAL_UNROLL
  for (int r = 0; r < Rows; ++r) {
    FOVEAL_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r * Vectors + v] = zero();
  }
  Matrix a = product.a.from(row);
  Matrix b = product.b.from(0, column);
  HWY_UNROLL(2)
  for (int k = product.depth; k > 0; --k, ++a.data, b.data += b.stride) {
    Vec right[Vectors];
    FOVEAL_UNROLL
    for (int v = 0; v < Vectors; ++v) right[v] = get(b.data + v * kLanes);
    FOVEAL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec left = splat(*a[r]);
      FOVEAL_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[r * Vectors + v] = Step::multiply_add(left, right[v], sums[r * Vectors + v]);
      }
    }
  }

  Matrix c = product.c.from(row, column);
  const bool accumulate = product.accumulate;
  FOVEAL_UNROLL
  for (int r = 0; r < Rows; ++r) {
    float* sums_of_row = next_row(c);
    FOVEAL_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* to = sums_of_row + v * kLanes;
      put(to, accumulate ? sums[r * Vectors + v] + get(to) : sums[r * Vectors + v]);
    }
  }
}

template <class Step, int... Shape>
constexpr auto block_table(std::integer_sequence<int, Shape...> /*shapes*/) {
  return std::array{&multiply_block<
      Step, std::min(Shape / kBlockVectors + 1, most_block_rows(Shape % kBlockVectors + 1)),
      Shape % kBlockVectors + 1>...};
}

/// `columns` is rounded up to whole vectors. A strip of B stays in the level 1 cache for all rows.
/// `between_blocks(work)` is told of the multiplications as they are done.
template <class Step = FloatStep, class Callback>
HWY_INLINE void multiply(const Product& product, int rows, int columns, Callback between_blocks) {
  static constexpr auto kBlocks =
      block_table<Step>(std::make_integer_sequence<int, kNarrowBlockRows * kBlockVectors>());
  for (int column = 0; column < columns; column += kBlockVectors * kLanes) {
    const int vectors = std::min(kBlockVectors, ceil_div(columns - column, kLanes));
    const int most = most_block_rows(vectors);
    for (int row = 0, count = 0; row < rows; row += count) {
      // Split the last rows evenly: a small block has too few sums to hide the latency of an FMA.
      const int left = rows - row;
      count = left <= most ? left : std::min(most, (left + 1) / 2);
      between_blocks(count * vectors * kLanes * product.depth);
      kBlocks[(count - 1) * kBlockVectors + vectors - 1](product, row, column);
    }
  }
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
