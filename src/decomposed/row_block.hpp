// What one round of GEMM, softmax and GEMM covers.
#pragma once

#include "core/sequence.hpp"
#include "decomposed/matrix.hpp"

namespace foveal::decomposed {

/// A row of a row block's matrices, as a place in the call's arrays.
struct Place {
  int sequence = 0;
  int token = 0;
  int head = 0;

  [[nodiscard]] FOVEAL_SHARED Slot slot() const { return {sequence, token}; }
};

/// The rows of a batched GEMM, as [matrix, token, head]. Each of its `matrices` belongs to one key
/// head: they are neighbouring key heads of one sequence, or one key head of several sequences.
struct RowBlock {
  Place first;
  int matrices = 1;
  int tokens = 0;
  int heads = 1;
  /// From one matrix to the next.
  int sequence_step = 0;
  int head_step = 0;

  [[nodiscard]] FOVEAL_SHARED int matrix_rows() const { return tokens * heads; }
  [[nodiscard]] FOVEAL_SHARED int rows() const { return matrices * matrix_rows(); }
  [[nodiscard]] FOVEAL_SHARED Place place(int row) const {
    const int matrix = row / matrix_rows();
    const int within = row % matrix_rows();
    return {first.sequence + matrix * sequence_step, first.token + within / heads,
            first.head + matrix * head_step + within % heads};
  }
};

/// A row block's keys or values as a GEMM's left operand.
struct Operand {
  const std::byte* first_key = nullptr;
  /// In elements.
  int64_t key_stride = 0;
  int64_t matrix_stride = 0;
};

}  // namespace foveal::decomposed
