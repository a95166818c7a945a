#include <algorithm>

#include "core/argument.hpp"
#include "core/buffer.hpp"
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

void measure_into(const Argument& scales, ConvertProblem& p) {
  for (int axis = 0; axis < 4; ++axis) p.scale_counts[axis] = scales.size(axis - 4);
  p.measured.scales = scales.view<4>();
  p.measured.channels_per_scale = p.rows.channels / scales.size(-1);
}

/// Has `quantize` fit the scales of fp8 or the global scale of nvfp4.
void plan_fitting(const Argument& x, const Cache& out, ConvertProblem& p) {
  const std::optional<Tensor>& fitted = out.data.dtype == fp8 ? out.scales : out.global_scale;
  if (!fitted) return;
  const Argument scales("scales", *fitted, p.device, "x");
  scales.expect_distinct_elements().expect_apart_from("x", x.tensor());
  measure_into(scales, p);
  p.rows.fits_scales =
      out.data.dtype == fp8 && std::ranges::all_of(std::array{-4, -3, -2}, [&](int axis) {
        return scales.size(axis) == x.size(axis);
      });
  p.fits_shared_scales = !p.rows.fits_scales;
}

/// Has a device report the f32 at `number` if it is outside `range`. `code` is a spare byte.
void report_if_outside(const Backend& backend, std::byte* number, MagnitudeRange range,
                       std::byte* code, Device device, const Context& context) {
  const Tensor from = Tensor::contiguous(number, f32, {1}, device);
  const Tensor to = Tensor::contiguous(code, fp8, {1}, device);
  ConvertProblem check = read_rows({"scale", from, device}, {"code", to, device});
  check.rows.checks_range = true;
  check.rows.range = range;
  backend.convert(check, context);
}

/// Converts on a device, which reports what `expect_not_faint` would refuse. A scale for the whole
/// tensor tells: nvfp4's own, or else an fp8 scale that is fitted on the side.
void convert_and_report_faint(const Backend& backend, ConvertProblem p, const Context& context) {
  const float least = least_for_tensor(p.rows.to.dtype);
  const Buffer code = allocate(backend, sizeof(float), p.device, context);
  if (p.fits_shared_scales) {
    backend.convert(p, context);
    return report_if_outside(backend, p.scale_at(0), {.most = nvfp4_global_scale(least)},
                             code.get(), p.device, context);
  }
  const Buffer scale = allocate(backend, sizeof(float), p.device, context);
  const Tensor measured = Tensor::contiguous(scale.get(), f32, {1}, p.device);
  measure_into({"scale", measured, p.device}, p);
  p.fits_shared_scales = true;
  backend.convert(p, context);
  report_if_outside(backend, scale.get(), {.least = fp8_scale(least)}, code.get(), p.device,
                    context);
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
                               target.expect_dtype({fp8, q8_0, q4_0, nvfp4, fp8_bf16, fp8_ds_mla}));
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
  const bool has_limits =
      scaling == Scaling::fit && !out.may_saturate && !p.fits_shared_scales && format != fp8_ds_mla;
  // Faint tokens lose nothing that counts beside strong ones, and may be unwritten padding.
  const bool judges_whole = has_limits
                                ? !judges_each_head(format)
                                : format == nvfp4 && p.fits_shared_scales && !out.may_saturate;
  if (has_limits && format != fp8_bf16) {
    limit_range(p.rows, p.device, "the result", /*may_underflow=*/judges_whole);
  }
  const bool is_on_host = p.device.kind == DeviceKind::cpu;
  // Shared scales that are yet to be fitted hold anything.
  if (is_on_host && !p.fits_shared_scales) expect_in_range(p);
  if (is_on_host && judges_whole) expect_not_faint(p);
  const Backend& backend = backend_for(p.device.kind);
  raise_reported_fault(backend, p.device);
  if (x.elements() > 0) {
    if (judges_whole && !is_on_host) return convert_and_report_faint(backend, p, context);
    return backend.convert(p, context);
  }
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
  ConvertProblem p = read_rows(source.expect_dtype({fp8, q8_0, q4_0, nvfp4, fp8_bf16, fp8_ds_mla}),
                               target.expect_dtype({f32, f16, bf16}));
  p.rows.from = source.cache_rows("scales", x.scales, x.global_scale);
  if (x.global_scale) target.expect_apart_from("the global scale", *x.global_scale);
  if (x.scales) target.expect_apart_from("scales", *x.scales);
  const Backend& backend = backend_for(p.device.kind);
  raise_reported_fault(backend, p.device);
  if (out.elements() > 0) backend.convert(p, context);
}

}  // namespace foveal
