// How results over disjoint keys join. The roundings are spelled out, because batch invariance
// needs the same bits from every kernel that inlines these.
#pragma once

#include "core/problem.hpp"
#include "cuda/ptx.cuh"

namespace foveal::cuda {

/// A softmax denominator, `total * exp(top)`. One number would lose `total` under a huge `top`.
struct alignas(8) Weight {
  float top = -kInfinity;
  float total = 0;
};

/// Two weights as one, and what each side's unnormalized output is multiplied by.
struct Join {
  Weight weight;
  float first;
  float second;

  FOVEAL_DEVICE Join(Weight a, Weight b) {
    weight.top = fmaxf(a.top, b.top);
    const auto factor = [&](float top) {
      return top == weight.top ? 1.0F : fast_exp2(__fmul_rn(__fsub_rn(top, weight.top), kLog2E));
    };
    first = factor(a.top);
    second = factor(b.top);
    weight.total = (*this)(a.total, b.total);
  }

  FOVEAL_DEVICE float operator()(float a, float b) const {
    return __fmaf_rn(a, first, __fmul_rn(b, second));
  }
};

/// What turns a row's unnormalized output into the result.
struct Normalizer {
  float factor;
  float lse;

  FOVEAL_DEVICE Normalizer(const Problem& p, int head, Weight weight) {
    float share = 1;
    if (p.sinks) {
      const Join with_sink(weight, {p.sinks.number(head), 1});
      weight = with_sink.weight;
      share = with_sink.first;
    }
    factor = weight.total == 0 ? 0 : __fmul_rn(share, fast_reciprocal(weight.total));
    lse = __fmaf_rn(fast_log2(weight.total), kLn2, weight.top);
  }
};

}  // namespace foveal::cuda
