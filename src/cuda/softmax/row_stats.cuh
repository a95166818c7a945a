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

/// Two probabilities as one, and what each side's unnormalized output is multiplied by.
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
  RowStats stats;
  float factor;

  FOVEAL_DEVICE explicit Normalizer(RowStats row) : Normalizer(1, row) {}
  FOVEAL_DEVICE Normalizer(RowStats row, float sink) : Normalizer(Join(row, {sink, 1})) {}
  FOVEAL_DEVICE Normalizer(const Problem& p, int head, RowStats row)
      : Normalizer(p.sinks ? Normalizer(row, p.sinks.number(head)) : Normalizer(row)) {}

  FOVEAL_DEVICE float lse() const { return __fmaf_rn(fast_log2(stats.sum), kLn2, stats.max); }

 private:
  FOVEAL_DEVICE explicit Normalizer(const Join& with_sink)
      : Normalizer(with_sink.first, with_sink.stats) {}
  /// The keys have `share` of the denominator's scale.
  FOVEAL_DEVICE Normalizer(float share, RowStats all) : stats(all) {
    factor = all.sum == 0 ? 0 : __fmul_rn(share, fast_reciprocal(all.sum));
  }
};

}  // namespace foveal::cuda
