#include <algorithm>

#include "core/argument.hpp"
#include "core/fail.hpp"
#include "core/validate.hpp"
#include "core/value_range.hpp"
#include "foveal/cache.hpp"

namespace foveal {
namespace {

using enum DType;

ConvertProblem read_rows(const Argument& x, const Argument& out) {
  if (x.tensor().rank == 0) bad_value("x has no axes, expected [..., d]");
  out.expect_shape(x.tensor().sizes(), "the shape of x")
      .expect_distinct_elements()
      .expect_apart_from("x", x.tensor());
  return {.device = x.tensor().device,
          .heads = x.size(-2),
          .rows = {.from = x.rows(), .to = out.rows(), .channels = x.head_size()}};
}

/// Has `quantize` fit the scales of fp8 or the global scale of nvfp4.
void plan_fitting(const Argument& x, const Cache& out, ConvertProblem& p) {
  const std::optional<Tensor>& fitted = out.data.dtype == fp8 ? out.scales : out.global_scale;
  if (!fitted) return;
  const Argument scales("scales", *fitted, p.device, "x");
  scales.expect_distinct_elements().expect_apart_from("x", x.tensor());
  for (int axis = 0; axis < 4; ++axis) p.scale_counts[axis] = scales.size(axis - 4);
  p.measured.scales = scales.view<4>();
  p.measured.channels_per_scale = p.rows.channels / scales.size(-1);
  p.rows.fits_scales =
      out.data.dtype == fp8 && std::ranges::all_of(std::array{-4, -3, -2}, [&](int axis) {
        return scales.size(axis) == x.size(axis);
      });
  p.fits_shared_scales = !p.rows.fits_scales;
}

}  // namespace

void Backend::convert(const ConvertProblem& /*problem*/, const Context& /*context*/) const {
  fail(ErrorKind::unsupported, "the {} back end cannot quantize or dequantize", name(kind()));
}

void Backend::sum(const SumProblem& /*problem*/, const Context& /*context*/) const {
  fail(ErrorKind::unsupported, "the {} back end cannot add or copy arrays in its own memory",
       name(kind()));
}

void quantize(const Tensor& x, const Cache& out, Scaling scaling, const Context& context) {
  const Argument source("x", x, x.device, "x");
  const Argument target("out", out.data, x.device, "x");
  ConvertProblem p = read_rows(source.expect_dtype({f32, f16, bf16}),
                               target.expect_dtype({fp8, q8_0, q4_0, nvfp4, fp8_bf16}));
  p.rows.to = target.cache_rows("scales", out.scales, out.global_scale);
  if (out.scales) {
    const Argument scales("scales", *out.scales, x.device, "x");
    scales.expect_apart_from("out", out.data);
    if (has_scale_bytes(out.data.dtype))
      scales.expect_distinct_elements().expect_apart_from("x", x);
    if (out.global_scale) {
      scales.expect_apart_from("the global scale", *out.global_scale);
      target.expect_apart_from("the global scale", *out.global_scale);
    }
  }
  if (scaling == Scaling::fit) plan_fitting(source, out, p);
  const DType format = out.data.dtype;
  if (scaling == Scaling::fit && !out.may_saturate && !p.fits_shared_scales && format != fp8_bf16) {
    // ggml's formats are encoded as ggml does it, however faint a block is.
    limit_range(p.rows, p.device, "the result", /*may_underflow=*/is_blocked(format));
  }
  if (p.device.kind == DeviceKind::cpu) expect_in_range(p);
  const Backend& backend = backend_for(p.device.kind);
  raise_reported_fault(backend, p.device);
  if (x.elements() > 0) return backend.convert(p, context);
  if (!p.fits_shared_scales) return;
  // Scales that cover nothing are 1.
  const float one = 1;
  for (int64_t index = 0; index < p.scale_count(); ++index) {
    backend.copy(p.scale_at(index), &one, sizeof(one), p.device, context);
  }
}

void dequantize(const Cache& x, const Tensor& out, const Context& context) {
  const Argument source("x", x.data, x.data.device, "x");
  const Argument target("out", out, x.data.device, "x");
  ConvertProblem p = read_rows(source.expect_dtype({fp8, q8_0, q4_0, nvfp4, fp8_bf16}),
                               target.expect_dtype({f32, f16, bf16}));
  p.rows.from = source.cache_rows("scales", x.scales, x.global_scale);
  if (x.global_scale) target.expect_apart_from("the global scale", *x.global_scale);
  if (x.scales) target.expect_apart_from("scales", *x.scales);
  const Backend& backend = backend_for(p.device.kind);
  raise_reported_fault(backend, p.device);
  if (out.elements() > 0) backend.convert(p, context);
}

}  // namespace foveal
