// Inputs in f64, which only the references take.
#pragma once

#include <cmath>
#include <vector>

#include "core/read_biased.hpp"
#include "foveal/attention.hpp"

namespace foveal {

/// Validation knows no f64 inputs, so it sees the first half of each number as an f32.
inline Tensor as_f32(Tensor x) {
  if (x.dtype != DType::f64) return x;
  x.dtype = DType::f32;
  for (int64_t& stride : x.strides) stride *= 2;
  return x;
}

inline Call as_f32(Call call) {
  for (Tensor* x : {&call.q, &call.k, &call.v}) *x = as_f32(*x);
  return call;
}

/// Gives a problem that was validated `as_f32` its call's operands. It has to outlive their use.
class WideInputs {
 public:
  WideInputs(const Call& call, Problem& p) {
    p.q.dtype = call.q.dtype;
    p.k.dtype = call.k.dtype;
    p.v.dtype = call.v.dtype;
    if (p.q.dtype != DType::f64 || p.scale == 0) return;
    // A problem's scale is an f32. A copy of the queries takes over what it lost in rounding.
    factor_ = call.scale.value_or(1 / std::sqrt(p.d)) / p.scale;
    const Rows given = p.q;
    queries_.resize(p.query_tokens() * p.heads * p.d);
    p.q.data = reinterpret_cast<std::byte*>(queries_.data());
    p.q.channel_stride = sizeof(double);
    p.q.head_stride = p.q.channel_stride * p.d;
    p.q.token_stride = p.q.head_stride * p.heads;
    p.q.outer_stride = p.q.token_stride * p.q.token_count;
    for (int64_t row = 0; row < p.query_tokens() * p.heads; ++row) {
      const int64_t token = row / p.heads;
      const Slot slot{static_cast<int>(token / p.q.token_count),
                      static_cast<int>(token % p.q.token_count)};
      read_biased(given, {}, slot, static_cast<int>(row % p.heads),
                  std::span(queries_).subspan(row * p.d, p.d));
    }
    for (double& x : queries_) x *= factor_;
  }
  WideInputs(const WideInputs&) = delete;

  /// What the problem's queries are the call's multiplied by.
  [[nodiscard]] double query_factor() const { return factor_; }

 private:
  std::vector<double> queries_;
  double factor_ = 1;
};

}  // namespace foveal
