// A score in float64, for the references of both passes.
#pragma once

#include <cmath>
#include <numeric>
#include <span>

#include "reference/reference.hpp"

namespace foveal {

inline constexpr double kHidden = -std::numeric_limits<double>::infinity();

/// What f32 itself loses of a score. It passes the contract's bound only for scores above 8.
inline constexpr double kScoreRounding = 0x1p-22;
/// What f32 loses in summing a dot product, even one whose terms cancel. It passes the contract's
/// bound only for products above 2.
inline constexpr double kProductRounding = 0x1p-20;

inline double capped_score(const Problem& p, std::span<const double> q, std::span<const double> k) {
  const double score = p.scale * std::inner_product(q.begin(), q.end(), k.begin(), 0.0);
  return p.softcap == 0 ? score : p.softcap * std::tanh(score / p.softcap);
}

inline double mean_square(std::span<const double> x) {
  return std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / static_cast<double>(x.size());
}

/// What dropout multiplies a weight by.
inline double dropout_factor(const Problem& p, const Sequence& s, int query, int head, int key) {
  if (!p.dropout) return 1;
  return p.dropout.keeps(p.dropout.stream(s.index, head), query, key) ? p.dropout.factor : 0;
}

inline double with_biases(double score, const Problem& p, const Sequence& s, int query, int head,
                          int key) {
  if (p.alibi) {
    score -= p.alibi.number(head) * std::abs(static_cast<double>(s.q_start + query - key));
  }
  if (!p.bias) return score;
  const double bias = p.bias.number(s.index, head, query, key);
  return std::abs(bias) < kSwampingBias ? score + bias : static_cast<float>(score + bias);
}

}  // namespace foveal
