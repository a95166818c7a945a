// Where the model takes tcgen05 to find each element. Nothing here comes from the kernel's
// descriptors.hpp, and tests/sm100/cute_layouts.cpp holds both against CuTe.
#pragma once

#include "core/portable.hpp"

namespace foveal::model {

FOVEAL_SHARED constexpr int field(uint64_t bits, int first, int count) {
  return static_cast<int>(bits >> first & ((1U << count) - 1));
}

/// A word of tensor memory.
struct Cell {
  int lane;
  int column;

  FOVEAL_SHARED static constexpr Cell at(uint32_t address) {
    return {field(address, 16, 16), field(address, 0, 16)};
  }
  FOVEAL_SHARED constexpr Cell operator+(Cell other) const {
    return {lane + other.lane, column + other.column};
  }
  bool operator==(const Cell&) const = default;
};

/// The cell of a thread's register in a load or store, from its address.
FOVEAL_SHARED constexpr Cell cell_of_16x256b(int thread, int index) {
  return {thread / 4 + index / 2 % 2 * 8, index / 4 * 8 + thread % 4 * 2 + index % 2};
}
FOVEAL_SHARED constexpr Cell cell_of_16x128b(int thread, int index) {
  return {thread / 4 + index % 2 * 8, index / 2 * 4 + thread % 4};
}

/// The cell of an element of the sum in a product of 64 or 128 rows, from its address.
FOVEAL_SHARED constexpr Cell cell_of_sum(int rows, int row, int column) {
  return {rows == 64 ? row / 16 * 32 + row % 16 : row, column};
}
/// The same for a left operand. An even `k` is the cell's low half.
FOVEAL_SHARED constexpr Cell cell_of_left(int rows, int row, int k) {
  return cell_of_sum(rows, row, k / 2);
}

/// The instruction descriptor of kind::f16.
struct Instruction {
  uint32_t bits;

  [[nodiscard]] FOVEAL_SHARED constexpr bool is_bf16() const { return field(bits, 7, 3) == 1; }
  [[nodiscard]] FOVEAL_SHARED constexpr bool right_is_mn_major() const {
    return field(bits, 16, 1) != 0;
  }
  [[nodiscard]] FOVEAL_SHARED constexpr int columns() const { return field(bits, 17, 6) * 8; }
  [[nodiscard]] FOVEAL_SHARED constexpr int rows() const { return field(bits, 24, 5) * 16; }

  /// Dense, unsaturated and unnegated, with like operands, a K-major left one and sums in f32.
  [[nodiscard]] FOVEAL_SHARED constexpr bool is_modelled() const {
    const bool has_plain_flags = field(bits, 0, 4) == 0 && field(bits, 6, 1) == 0 &&
                                 field(bits, 13, 3) == 0 && field(bits, 23, 1) == 0 &&
                                 field(bits, 29, 3) == 0;
    const bool has_types =
        field(bits, 4, 2) == 1 && field(bits, 7, 3) <= 1 && field(bits, 7, 3) == field(bits, 10, 3);
    const bool has_shape =
        (rows() == 64 || rows() == 128) && columns() > 0 && columns() <= 256 && columns() % 64 == 0;
    return has_plain_flags && has_types && has_shape;
  }
};

/// The descriptor of a matrix of 16-bit elements in shared memory.
struct Matrix {
  uint64_t bits;

  /// Blackwell's version and the 128-byte swizzle, with no base offset and no reserved bit.
  [[nodiscard]] FOVEAL_SHARED constexpr bool is_modelled() const {
    return field(bits, 14, 2) == 0 && field(bits, 30, 2) == 0 && field(bits, 46, 3) == 1 &&
           field(bits, 49, 12) == 0 && field(bits, 61, 3) == 2;
  }

  /// The address of the element that is `k` along the sum and `mn` across it.
  [[nodiscard]] FOVEAL_SHARED constexpr uint32_t address(bool is_mn_major, int mn, int k) const {
    const int start = field(bits, 0, 14) * 16;
    const int leading = field(bits, 16, 14) * 16;
    const int stride = field(bits, 32, 14) * 16;
    const int offset = is_mn_major ? mn / 64 * leading + mn % 64 * 2 + k / 8 * stride + k % 8 * 128
                                   : mn / 8 * stride + mn % 8 * 128 + k * 2;
    return (start + offset) ^ field(start + offset, 7, 3) << 4;
  }
};

}  // namespace foveal::model
