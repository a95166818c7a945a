#include <fmt/ranges.h>

#include "core/argument.hpp"
#include "core/backward.hpp"
#include "core/fail.hpp"
#include "core/operands.hpp"

namespace foveal {
namespace {

using enum DType;

Problem validate_forward(Call call, Precision precision) {
  if (precision == Precision::f64) call.out = call.lse = std::nullopt;
  Problem p = validate_inputs(call);
  Features unserved = Features::used_by(p) - kDifferentiable - kDropout;
  if (call.out_rotary) unserved = unserved | Features{Feature::out_rotary};
  if (call.out_format) unserved = unserved | Features{Feature::out_format};
  if (!unserved.empty()) {
    fail(ErrorKind::unsupported, "there is no backward pass with {}",
         fmt::join(unserved.names(), " or "));
  }
  if (precision == Precision::native && !(call.out && call.lse)) {
    bad_value("{} is missing, expected what the forward pass wrote", call.out ? "lse" : "out");
  }
  finish_validation(call, p);
  return p;
}

void expect_separate(const Call& call, const Gradients& gradients) {
  for_each_written(gradients, [&](std::string_view name, const Tensor& written) {
    const Argument argument(name, written, call.q.device);
    const auto expect_apart = [&](std::string_view other_name, const Tensor& other) {
      if (&other != &written) argument.expect_apart_from(other_name, other);
    };
    argument.expect_distinct_elements();
    for_each_input(call, expect_apart);
    for_each_written(gradients, expect_apart);
    expect_apart("out's gradient", gradients.out);
    if (gradients.lse) expect_apart("lse's gradient", *gradients.lse);
    if (call.out) expect_apart("out", *call.out);
    if (call.lse) expect_apart("lse", *call.lse);
  });
}

}  // namespace

BackwardProblem validate(const Call& call, const Gradients& gradients, Precision precision) {
  BackwardProblem p;
  static_cast<Problem&>(p) = validate_forward(call, precision);
  p.operation = Operation::backward;

  const auto read = [&](std::string_view of, const Tensor& gradient, DType dtype,
                        std::span<const int64_t> shape) {
    Argument argument(of, gradient, p.device);
    argument.expect_dtype({dtype}).expect_shape(shape, "the shape of its array");
    return argument;
  };
  const auto written = [&](DType dtype) { return precision == Precision::f64 ? f64 : dtype; };
  const Tensor out = output_layout(call, p);
  p.d_out = read("out's gradient", gradients.out, out.dtype, out.sizes()).rows();
  if (gradients.lse) {
    const auto shape = out.sizes().first(out.rank - 1);
    p.d_lse = read("lse's gradient", *gradients.lse, f32, shape).view<3>();
  }
  p.d_q = read("q's gradient", gradients.q, written(call.q.dtype), call.q.sizes()).rows();
  p.d_k = read("k's gradient", gradients.k, written(call.k.dtype), call.k.sizes()).rows();
  p.d_v = read("v's gradient", gradients.v, written(call.v.dtype), call.v.sizes()).rows();
  if (gradients.bias) {
    if (!call.bias) bad_value("bias's gradient is asked for without bias, expected both");
    const Argument bias =
        read("bias's gradient", *gradients.bias, written(f32), call.bias->sizes());
    p.d_bias = bias.view<4>();
    for (int axis = 0; axis < 4; ++axis) p.bias_shape[axis] = bias.size(axis - 4);
  }
  if (gradients.sinks) {
    if (!call.sinks) bad_value("sinks' gradient is asked for without sinks, expected both");
    p.d_sinks =
        read("sinks' gradient", *gradients.sinks, written(f32), call.sinks->sizes()).view<1>();
  }
  expect_separate(call, gradients);
  return p;
}

}  // namespace foveal
