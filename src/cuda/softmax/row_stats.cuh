// How results over disjoint keys join. The roundings are spelled out, because batch invariance
// needs the same bits from every kernel that inlines these.
#pragma once

#include "core/problem.hpp"
#include "cuda/ptx/ptx.cuh"

namespace foveal::cuda {

/// A softmax denominator, `total * exp(top)`. One number would lose `total` under a huge `top`.
struct alignas(8) RowStats {
  float max = -kInfinity;
  float sum = 0;
};

/// Two weights as one, and what each side's unnormalized output is multiplied by.
struct Join {
  RowStats stats;
  float first;
  float second;

  FOVEAL_DEVICE Join(RowStats a, RowStats b) {
    stats.max = fmaxf(a.max, b.max);
    const auto factor = [&](float top) {
      return top == stats.max ? 1.0F : fast_exp2(__fmul_rn(__fsub_rn(top, stats.max), kLog2E));
    };
    first = factor(a.max);
    second = factor(b.max);
    stats.sum = (*this)(a.sum, b.sum);
  }

  FOVEAL_DEVICE float operator()(float a, float b) const {
    return __fmaf_rn(a, first, __fmul_rn(b, second));
  }
};

/// What turns a row's unnormalized output into the result.
struct Normalizer {
  float factor;
  float lse;

  FOVEAL_DEVICE Normalizer(const Problem& p, int head, RowStats stats) {
    float share = 1;
    if (p.sinks) {
      const Join with_sink(stats, {p.sinks.number(head), 1});
      stats = with_sink.stats;
      share = with_sink.first;
    }
    factor = stats.sum == 0 ? 0 : __fmul_rn(share, fast_reciprocal(stats.sum));
    lse = __fmaf_rn(fast_log2(stats.sum), kLn2, stats.max);
  }
};

}  // namespace foveal::cuda
