// The copies and sums of whole arrays that core/sum_problem.hpp describes.
#pragma once

#include "shader/kernels/rows.h"

namespace kernels {

/// A threadgroup takes one index of the first three axes.
FOVEAL_INLINE void sum(const constant Sum& p, Thread t) {
  const int i = t.group / p.shape[2] / p.shape[1];
  const int j = t.group / p.shape[2] % p.shape[1];
  const int k = t.group % p.shape[2];
  const int length = p.lengths.data == nullptr ? p.shape[3] : integer(p.lengths, i);
  for (int l = t.index; l < p.shape[3]; l += t.count) {
    float x = p.a.data == nullptr ? 0.0F : number(p.a, i, j, k, l);
    if (p.b.data != nullptr) x += number(p.b, i, j, k, l);
    const bool is_kept = p.keeps.data == nullptr || load<int>(at(p.keeps, i, j, k, l)) > 0;
    store_number(at(p.out, i, j, k, l), p.out.format,
                 is_kept && l < length ? x : x + p.padding_term);
  }
}

}  // namespace kernels
