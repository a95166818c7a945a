// Copies and sums of whole arrays, which front ends need beside attention: plain data, copied into
// kernels as it is.
#pragma once

#include "core/problem.hpp"

namespace foveal {

/// `out = a + b`, and `padding_term` more on the elements that are padding. The shape is not empty.
/// All but `out` are optional and may be broadcast.
struct SumProblem {
  Device device;
  int shape[4] = {};
  View<4> out;
  View<4> a{};
  View<4> b{};
  /// int32. An element is padding where this is not positive,
  View<4> keeps{};
  /// or where its last index is not below the length for its first.
  View<1> lengths{};
  float padding_term = 0;

  [[nodiscard]] FOVEAL_SHARED int64_t rows() const {
    return int64_t{shape[0]} * shape[1] * shape[2];
  }

  FOVEAL_SHARED void compute(int i, int j, int k, int l) const {
    float x = a ? a.number(i, j, k, l) : 0;
    if (b) x += b.number(i, j, k, l);
    if ((keeps && keeps.integer(i, j, k, l) <= 0) || (lengths && l >= lengths.integer(i))) {
      x += padding_term;
    }
    store_number(out.at(i, j, k, l), out.dtype, x);
  }
};

}  // namespace foveal
