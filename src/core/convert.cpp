#include <algorithm>

#include "core/argument.hpp"
#include "core/fail.hpp"
#include "core/planner.hpp"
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

}  // namespace

void Backend::convert(const ConvertProblem& /*problem*/, const Context& /*context*/) const {
  fail(ErrorKind::unsupported, "the {} back end cannot quantize or dequantize", name(kind()));
}

void quantize(const Tensor& x, const Cache& out, Scaling scaling, const Context& context) {
  const Argument source("x", x, x.device, "x");
  const Argument target("out", out.data, x.device, "x");
  ConvertProblem p =
      read_rows(source.expect_dtype({f32, f16, bf16}), target.expect_dtype({fp8, q8_0, q4_0}));
  p.rows.to = target.cache_rows("scales", out.scales);
  if (out.scales) {
    const Argument scales("scales", *out.scales, x.device, "x");
    scales.expect_apart_from("out", out.data);
    for (int axis = 0; axis < 4; ++axis) p.scale_counts[axis] = scales.size(axis - 4);
    if (scaling == Scaling::fit) {
      scales.expect_distinct_elements().expect_apart_from("x", x);
      p.rows.fits_scales = std::ranges::all_of(
          std::array{-4, -3, -2}, [&](int axis) { return scales.size(axis) == source.size(axis); });
      p.fits_shared_scales = !p.rows.fits_scales;
    }
  }
  const Backend& backend = backend_for(p.device.kind);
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
  ConvertProblem p =
      read_rows(source.expect_dtype({fp8, q8_0, q4_0}), target.expect_dtype({f32, f16, bf16}));
  p.rows.from = source.cache_rows("scales", x.scales);
  if (x.scales) target.expect_apart_from("scales", *x.scales);
  if (out.elements() > 0) backend_for(p.device.kind).convert(p, context);
}

}  // namespace foveal
