// The route's kernels other than the softmax and the last one.
#pragma once

#include "decomposed/finish.hpp"
#include "decomposed/softmax.hpp"

namespace foveal::decomposed {

/// Copies a row block of queries, keys or values into a matrix, dequantized and padded with zeros.
struct Pack : Runs {
  Rows from;
  RowBlock block;

  template <class AnyCta>
  FOVEAL_SHARED void run(const AnyCta& cta) const {
    const bool is_aligned = has_aligned_runs(from, columns);
    const bool narrows = matrix.dtype == DType::f16 && from.dtype != DType::f16;
    for_each(cta, [&](int row, int column) {
      const Place at = block.place(row);
      Run run{};
      if (is_aligned) {
        run = load_run(from.row(at.slot(), at.head) + column * from.channel_stride, from.dtype);
      }
      FOVEAL_UNROLLED
      for (int i = 0; i < kRun; ++i) {
        if (!is_aligned && column + i < columns) {
          run.x[i] = from.number(at.slot(), at.head, column + i);
        }
        if (narrows) run.x[i] = saturated(run.x[i]);
      }
      store_run(matrix.at(row, column), matrix.dtype, run);
    });
  }
};

/// Fills a GEMM's output with NaN, so that a candidate cannot pass on the last one's result.
struct Poison : Runs {
  template <class AnyCta>
  FOVEAL_SHARED void run(const AnyCta& cta) const {
    Run run;
    for (float& x : run.x) x = same_bits<float>(0x7FC00000U);
    for_each(cta,
             [&](int row, int column) { store_run(matrix.at(row, column), matrix.dtype, run); });
  }
};

/// Condenses a GEMM's output, so that candidates can be compared without room for a second one.
struct Digest : Runs {
  /// Of one CTA's share.
  struct Sums {
    /// Each element has a pseudo-random sign, so that errors and swaps do not cancel.
    float signed_values = 0;
    float squares = 0;
  };
  Sums* sums = nullptr;

  template <class AnyCta>
  FOVEAL_SHARED void run(const AnyCta& cta) const {
    Sums own;
    for_each(cta, [&](int row, int column) {
      const Run run = load_run(matrix.at(row, column), matrix.dtype);
      uint32_t signs = static_cast<uint32_t>(row) * 0x9E3779B1U + column;
      signs = (signs ^ signs >> 15) * 0x85EBCA6BU >> 24;
      FOVEAL_UNROLLED
      for (int i = 0; i < kRun; ++i) {
        if (column + i >= columns) continue;
        const float x = matrix.dtype == DType::f16 ? saturated(run.x[i]) : run.x[i];
        own.signed_values += (signs >> i & 1) != 0 ? x : -x;
        own.squares += x * x;
      }
    });
    own = {cta.sum(own.signed_values), cta.sum(own.squares)};
    if (cta.thread == 0) sums[cta.index] = own;
  }
};

}  // namespace foveal::decomposed
