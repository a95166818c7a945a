// The steps of a matrix of scores that is kept in memory.
#pragma once

#include "cpu/kernels/exponential.hpp"
#include "cpu/kernels/matmul.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

inline void multiply_matrices(Matrix a, Matrix b, Matrix c, int rows, int columns, int depth) {
  multiply({a, b, c, depth}, rows, columns, [](int /*work*/) {});
}

inline void cap_scores(float* x, int count, float softcap) {
  for (int c = 0; c < count; c += kLanes) {
    put(x + c, tanh(get(x + c) / splat(softcap)) * splat(softcap));
  }
}

inline void normalize_scores(float* x, int count, float sink) {
  [[maybe_unused]] const FlushToZero flushing;
  Vec tops = splat(sink);
  for (int c = 0; c < count; c += kLanes) tops = hn::Max(tops, get(x + c));
  const float top = max_of(tops);
  if (top == -kInfinity) return clear_vectors(x, count);
  Vec sums = zero();
  for (int c = 0; c < count; c += kLanes) {
    put(x + c, exp(get(x + c) - splat(top)));
    sums += get(x + c);
  }
  scale_floats(x, count, 1 / (sum_of(sums) + std::exp(sink - top)));
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
