#include "onnx/operands.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/fail.hpp"
#include "core/read_biased.hpp"
#include "core/sum_problem.hpp"

namespace foveal::onnx {

Tensor slice(Tensor t, int axis, int64_t first, int64_t count) {
  t.shape[axis] = count;
  if (t.elements() > 0) {
    t.data = static_cast<std::byte*>(t.data) + first * t.strides[axis] * stride_bytes(t.dtype);
  }
  return t;
}

Tensor swap_heads(Tensor t) {
  std::swap(t.shape[1], t.shape[2]);
  std::swap(t.strides[1], t.strides[2]);
  return t;
}

Tensor split_heads(std::string_view name, Tensor t, std::string_view attribute, int64_t heads) {
  if (heads < 1) bad_value("{} is {}, expected at least 1", attribute, heads);
  const int last = t.rank++ - 1;
  if (t.shape[last] % heads != 0) {
    bad_value("{} has hidden size {}, expected a multiple of {} = {}", name, t.shape[last],
              attribute, heads);
  }
  t.shape[last + 1] = t.shape[last] / heads;
  t.strides[last + 1] = t.strides[last];
  t.strides[last] *= t.shape[last + 1];
  t.shape[last] = heads;
  return t;
}

bool is_same_memory(const Tensor& a, const Tensor& b) {
  return a.data == b.data && a.strides == b.strides;
}

void Operands::check() const {
  using enum DType;
  const auto operand = [&](std::string_view name, const Tensor& t) {
    return Argument(name, t, q.device, "query").expect_dtype({q.dtype});
  };
  const int d = Argument("query", q, q.device).expect_dtype({f32, f16, bf16}).head_size();
  const int64_t kv_heads = k.shape[2];
  operand("key", k).expect_shape({batch(), kAny, kAny, d}, "[b, l, heads, head size], once split");
  const int dv = operand("value", v)
                     .expect_shape({batch(), new_keys(), kv_heads, kAny},
                                   "[b, l, heads, head size], once split")
                     .head_size();
  if (past_key.has_value() != past_value.has_value()) {
    bad_value("only one of past_key and past_value is given, expected both or neither");
  }
  if (!past_key || !past_value) return;
  operand("past_key", *past_key)
      .expect_shape({batch(), kv_heads, kAny, d}, "[b, heads, past, head size]");
  operand("past_value", *past_value)
      .expect_shape({batch(), kv_heads, past_capacity(), dv}, "[b, heads, past, head size]");
}

Outputs Operands::layouts(int64_t capacity, int64_t keys) const {
  const auto like_q = [&](std::initializer_list<int64_t> shape) {
    return Tensor::contiguous(nullptr, q.dtype, shape, q.device);
  };
  return {like_q({batch(), queries(), heads() * v.shape[3]}),
          like_q({batch(), k.shape[2], capacity, k.shape[3]}),
          like_q({batch(), v.shape[2], capacity, v.shape[3]}),
          like_q({batch(), heads(), queries(), keys})};
}

void Operands::check(const Outputs& outputs, const Outputs& layouts) const {
  std::vector<std::pair<std::string_view, Tensor>> others{{"query", q}, {"key", k}, {"value", v}};
  if (past_key && past_value) {
    others.insert(others.end(), {{"past_key", *past_key}, {"past_value", *past_value}});
  }
  const auto expect = [&](std::string_view name, const std::optional<Tensor>& given,
                          const std::optional<Tensor>& layout, std::string_view its_past = {}) {
    if (!given || !layout) return;
    const Argument output(name, *given, q.device, "query");
    output.expect_dtype({layout->dtype})
        .expect_shape(layout->sizes(), "its layout")
        .expect_distinct_elements();
    for (const auto& [other_name, other] : others) {
      if (other_name == its_past && is_same_memory(*given, other)) continue;
      output.expect_apart_from(other_name, other);
    }
    others.emplace_back(name, *given);
  };
  expect("output", outputs.output, layouts.output);
  expect("present_key", outputs.present_key, layouts.present_key, "past_key");
  expect("present_value", outputs.present_value, layouts.present_value, "past_value");
  expect("qk", outputs.qk, layouts.qk);
  if (outputs.qk && q.device.kind != DeviceKind::cpu) {
    fail(ErrorKind::unsupported, "qk is asked for on {}, expected host arrays", name(q.device));
  }
}

Workbench::Workbench(Device device, const Context& context)
    : device_(device), backend_(backend_for(device.kind)), context_(context) {}

Tensor Workbench::scratch(DType dtype, std::initializer_list<int64_t> shape) {
  return output_or_scratch({}, Tensor::contiguous(nullptr, dtype, shape, device_));
}

Tensor Workbench::output_or_scratch(const std::optional<Tensor>& output,
                                    const std::optional<Tensor>& layout) {
  if (output) return *output;
  Tensor t = layout.value();
  // Any address lets the limits on a shape be checked before its size is computed.
  t.data = this;
  const Argument checked("a node's scratch memory", t, device_);
  const int64_t bytes = std::max<int64_t>(t.elements() * stride_bytes(t.dtype), 1);
  t.data = buffers_.emplace_back(allocate(backend_, bytes, device_, context_)).get();
  return t;
}

Tensor Workbench::normalized(const Tensor& x, std::string_view name, const Tensor& weight,
                             double epsilon) {
  using enum DType;
  const auto [batch, tokens, heads, d] = x.shape;
  const View<1> weights = Argument(name, weight, {})
                              .expect_dtype({f32, f16, bf16})
                              .expect_shape({d}, "[head size]")
                              .view<1>();
  if (!(epsilon > 0)) bad_value("the epsilon of {} is {}, expected above 0", name, epsilon);
  const Tensor copy = scratch(x.dtype, {batch, tokens, heads, d});
  const Rows from = Argument("a norm's input", x, {}).rows();
  const Rows to = Argument("a norm", copy, {}).rows();
  std::vector<float> row(d);
  for (int64_t n = 0; n < batch * tokens * heads; ++n) {
    const Slot slot{static_cast<int>(n / heads / tokens), static_cast<int>(n / heads % tokens)};
    const auto head = static_cast<int>(n % heads);
    read_biased<float>(from, {}, slot, head, row);
    const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
    const auto factor =
        static_cast<float>(1 / std::sqrt(squares / static_cast<double>(d) + epsilon));
    for (int c = 0; c < d; ++c) {
      store_number(to.row(slot, head) + c * to.channel_stride, x.dtype,
                   row[c] * factor * weights.number(c));
    }
  }
  return copy;
}

SumProblem Workbench::sum_into(const Tensor& out, const std::optional<Tensor>& a) const {
  SumProblem p{.device = device_, .out = Argument("a sum", out, device_).view<4>()};
  std::ranges::copy(out.shape, p.shape);
  if (a) p.a = Argument("a term", *a, device_).view<4>();
  return p;
}

void Workbench::sum(const Tensor& out, const std::optional<Tensor>& a,
                    const std::optional<Tensor>& b) const {
  if (out.elements() == 0) return;
  SumProblem p = sum_into(out, a);
  if (b) p.b = Argument("a term", *b, device_).view<4>();
  backend_.sum(p, context_);
}

void Workbench::pad(const Tensor& out, const std::optional<Tensor>& a, const Tensor& mask,
                    float term) const {
  if (out.elements() == 0) return;
  SumProblem p = sum_into(out, a);
  const Argument padding("a mask", mask, device_);
  if (mask.rank == 1) {
    p.lengths = padding.view<1>();
  } else {
    p.keeps = padding.view<4>();
  }
  p.padding_term = term;
  backend_.sum(p, context_);
}

void Workbench::extend(const Tensor& present, const std::optional<Tensor>& past, int64_t first,
                       const Tensor& fresh, const std::optional<Tensor>& bias) const {
  if (past && !is_same_memory(present, *past)) sum(slice(present, 2, 0, past->shape[2]), past);
  std::optional<Tensor> for_each_token = bias;
  if (bias) {
    for_each_token->rank = 3;
    for_each_token->shape = {bias->shape[0], 1, bias->shape[1]};
    for_each_token->strides = {bias->strides[0], 0, bias->strides[1]};
  }
  sum(slice(present, 2, first, fresh.shape[1]), swap_heads(fresh), for_each_token);
}

}  // namespace foveal::onnx
