#include "core/argument.hpp"
#include "core/fail.hpp"
#include "core/operands.hpp"
#include "core/validate.hpp"

namespace foveal {
namespace {

using enum DType;

void read_rotary(const OutRotary& rotary, const Tensor& layout, Problem& p) {
  const Argument cos("out_rotary's cos", rotary.cos, p.device);
  const Argument sin("out_rotary's sin", rotary.sin, p.device);
  std::array shape = layout.shape;
  shape[layout.rank - 2] = Argument::kAny;
  cos.expect_dtype({f32, float_dtype(p.q.dtype)})
      .expect_shape(std::span(shape.data(), layout.rank - 1),
                    p.q_offsets ? "[total_q, r / 2]" : "[b, sq, r / 2]");
  sin.expect_dtype({rotary.cos.dtype}).expect_shape(rotary.cos.sizes(), "the shape of cos");
  if (cos.size(-1) > p.dv / 2) {
    bad_value("out_rotary has {} pairs, expected at most {} for v's head size {}", cos.size(-1),
              p.dv / 2, p.dv);
  }
  p.out_rotation = {cos.view<3>(), sin.view<3>(), cos.size(-1)};
}

Argument output(std::string_view name, const Tensor& tensor, const Call& call) {
  Argument argument(name, tensor, call.q.device);
  argument.expect_distinct_elements();
  for_each_input(call, [&](std::string_view input_name, const Tensor& input) {
    argument.expect_apart_from(input_name, input);
  });
  return argument;
}

Rows quantized_rows(const Argument& out, const Call& call) {
  if (!call.out_scales) {
    bad_value("out_scales is missing, expected a tensor as scales_layout(out) describes");
  }
  const Argument scales = output("out_scales", *call.out_scales, call);
  scales.expect_apart_from("out", out.tensor());
  if (call.lse) output("lse", *call.lse, call).expect_apart_from("out_scales", *call.out_scales);
  if (out.tensor().dtype == fp8) {
    scales.expect_shape(scales_layout(out.tensor()).sizes(), "[..., h, dv / 128]");
  }
  if (out.tensor().dtype == nvfp4 && !call.out_global_scale) {
    bad_value(
        "out is nvfp4 without a global scale, which would lose small and large results: give one "
        "of about 2688 over the largest magnitude, or quantize a plain result");
  }
  return out.cache_rows("out_scales", call.out_scales, call.out_global_scale);
}

}  // namespace

Tensor output_layout(const Call& call, const Problem& p) {
  std::array shape = call.q.shape;
  shape[call.q.rank - 1] = p.dv;
  const DType dtype = call.out_format.value_or(float_dtype(p.q.dtype));
  if (call.out_format) {
    if (dtype != fp8 && dtype != nvfp4)
      bad_value("out_format is {}, expected fp8 or nvfp4", name(dtype));
    const int width = dtype == fp8 ? kFp8OutputChannels : kNvfp4Channels;
    if (p.dv % width != 0) {
      bad_value("v has head size {}, expected a multiple of {} for out_format {}", p.dv, width,
                name(dtype));
    }
  }
  return Tensor::contiguous(nullptr, dtype, std::span(shape.data(), call.q.rank), p.device);
}

Rows plain_output(const Problem& p, DType dtype) {
  Rows out = p.q;
  out.data = nullptr;
  out.dtype = dtype;
  out.scales = {};
  out.channel_stride = stride_bytes(dtype);
  out.head_stride = row_bytes(dtype, p.dv);
  out.token_stride = p.heads * out.head_stride;
  out.outer_stride = out.token_count * out.token_stride;
  return out;
}

void read_outputs(const Call& call, Precision precision, Problem& p) {
  const Tensor layout = output_layout(call, p);
  const auto stored = [&](DType dtype) { return precision == Precision::f64 ? f64 : dtype; };
  if (call.out_rotary) read_rotary(*call.out_rotary, layout, p);
  if (call.out_scales && !call.out_format)
    bad_value("out_scales is given without out_format, expected both");
  if (call.out_global_scale && call.out_format != nvfp4) {
    bad_value("out_global_scale is given, expected out_format nvfp4 with it");
  }
  if (call.out) {
    const Argument out = output("out", *call.out, call);
    out.expect_dtype({stored(layout.dtype)})
        .expect_shape(layout.sizes(), "q's shape with v's head size");
    p.out = is_quantized(call.out->dtype) ? quantized_rows(out, call) : out.rows();
  } else {
    p.out = plain_output(p, layout.dtype);
  }
  if (call.lse) {
    const Argument lse = output("lse", *call.lse, call);
    lse.expect_dtype({stored(f32)})
        .expect_shape(layout.sizes().first(layout.rank - 1), "q's shape without its last axis");
    if (call.out) lse.expect_apart_from("out", *call.out);
    p.lse = lse.view<3>();
  }
}

}  // namespace foveal
