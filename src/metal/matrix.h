// Apple's 8x8 simdgroup matrices, in the terms that shader/kernels/attention.h is written in.
#pragma once

#include "shader/kernels/memory.h"

namespace kernels {

FOVEAL_CONSTANT int kLanes = 32;
FOVEAL_CONSTANT int kMostSharedBytes = 32 << 10;
/// A matrix is `kSide` by `kSide`. A lane holds `kPerLane` adjacent columns of one row.
FOVEAL_CONSTANT int kSide = 8;
FOVEAL_CONSTANT int kPerLane = 2;
/// Whether values are staged with a row for each channel.
FOVEAL_CONSTANT bool kTransposesValues = false;

// Lanes interleave the bits of the row and the column. The language leaves this unspecified, but
// Apple's own MLX relies on it.
FOVEAL_INLINE int row_of_lane(int lane) { return (lane >> 2 & 4) + (lane >> 1 & 3); }
FOVEAL_INLINE int column_of_lane(int lane) { return (lane >> 1 & 4) + (lane & 1) * 2; }

/// Where a staged matrix has its `row`th row.
FOVEAL_INLINE int stored_row(int row) { return row; }

FOVEAL_INLINE float row_max(float x) {
  x = fmax(x, simd_shuffle_xor(x, ushort(1)));
  return fmax(x, simd_shuffle_xor(x, ushort(8)));
}

FOVEAL_INLINE float row_sum(float x) {
  x += simd_shuffle_xor(x, ushort(1));
  return x + simd_shuffle_xor(x, ushort(8));
}

/// A matrix of queries or probabilities, in registers.
template <class T>
using Operand = metal::simdgroup_matrix<T, kSide, kSide>;

template <class T>
FOVEAL_INLINE Operand<T> load_matrix(Shared from, int pitch, bool transposes) {
  Operand<T> matrix;
  metal::simdgroup_load(matrix, reinterpret_cast<const threadgroup T*>(from),
                        ulong(pitch / Number<T>::kBytes), ulong2{0, 0}, transposes);
  return matrix;
}

template <class Q>
FOVEAL_INLINE Operand<Q> load_queries(Shared from, int pitch, int) {
  return load_matrix<Q>(from, pitch, false);
}

template <class T>
FOVEAL_INLINE Operand<T> as_operand(const thread float* x, int) {
  Operand<T> matrix;
  matrix.thread_elements()[0] = T(x[0]);
  matrix.thread_elements()[1] = T(x[1]);
  return matrix;
}

template <class Left, class Right>
FOVEAL_INLINE void accumulate(thread float* sums, const thread Left& left,
                              const thread Right& right) {
  Operand<float> product;
  metal::simdgroup_multiply_accumulate(product, left, right, as_operand<float>(sums, 0));
  sums[0] = product.thread_elements()[0];
  sums[1] = product.thread_elements()[1];
}

/// Adds the queries' dot products with a matrix of staged keys.
template <class T, class Queries>
FOVEAL_INLINE void multiply_keys(thread float* sums, const thread Queries& queries, Shared keys,
                                 int pitch, int) {
  accumulate(sums, queries, load_matrix<T>(keys, pitch, true));
}

/// Adds the probabilities' product with a matrix of staged values.
template <class T>
FOVEAL_INLINE void multiply_values(thread float* sums, const thread Operand<T>& probabilities,
                                   Shared values, int pitch, int) {
  accumulate(sums, probabilities, load_matrix<T>(values, pitch, false));
}

}  // namespace kernels
