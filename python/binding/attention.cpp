#include "attention.hpp"

#include "cache.hpp"
#include "errors.hpp"
#include "origins.hpp"
#include "step.hpp"

namespace foveal::python {
namespace {

/// A view of PyTorch's in that layout, whose memory has the heads before the tokens.
Result allocate_heads_first(Arrays& arrays, const Tensor& layout) {
  const Result stored = arrays.allocate(layout.dtype, swap_heads(layout).sizes());
  return {stored.array.attr("transpose")(1, 2), swap_heads(stored.tensor)};
}

/// Allocates the results that the caller did not pass, and fills them through `work`.
template <class Work>
nb::object compute(Request& request, const Tensor& layout, std::optional<DType> dtype,
                   const Work& work) {
  Arrays& arrays = request.arrays;
  Call& call = request.call;
  const ScaleOrder order = to_scale_order("out_swizzle", request.out_swizzle,
                                          request.defers_nvfp4 ? DType::nvfp4 : call.out_format);
  Result out;
  Result scales;
  Result lse;
  if (!request.out) {
    out = request.is_heads_first ? allocate_heads_first(arrays, layout)
                                 : arrays.allocate(dtype.value_or(layout.dtype), layout.sizes());
    call.out = out.tensor;
  }
  if (!request.out && call.out_format && !dtype) {
    const Tensor like = scales_layout(layout, order);
    scales = arrays.allocate(like.dtype, like.sizes());
    call.out_scales = scales.tensor;
  }
  if (request.return_lse) {
    lse = arrays.allocate(dtype.value_or(DType::f32), layout.sizes().first(layout.rank - 1));
    call.lse = lse.tensor;
  }
  arrays.run(work);
  nb::object result = request.out ? nb::borrow(request.out) : arrays.finish(out);
  if (scales.array) {
    result = quantized_type()(result, name(layout.dtype), arrays.finish(scales),
                              request.out_global_scale);
    note_origin(result, {out.tensor, scales.tensor}, /*is_fitted=*/false);
  }
  if (request.defers_nvfp4 && !dtype) {
    result = quantize_output(result, request.out_swizzle, call.batch_invariant);
  }
  return request.return_lse ? nb::make_tuple(result, arrays.finish(lse)) : result;
}

}  // namespace

nb::object call_attention(Request& request) {
  CheckedCall checked(request.call);
  Step* step = request.step ? nb::cast<OwnedStep&>(request.step).prepare(request) : nullptr;
  return compute(request, checked.result_layout(), {}, [&](Context& context) {
    context.step = step;
    context.threads = request.threads;
    std::move(checked).attention(context);
  });
}

nb::object call_reference(Request& request) {
  if (const Device device = request.call.q.device; device.kind != DeviceKind::cpu) {
    refuse(PyExc_ValueError, "q is on {}, expected cpu for the reference", name(device));
  }
  request.arrays.return_numpy();
  Call shapes = request.call;
  for (Tensor* x : {&shapes.q, &shapes.k, &shapes.v}) {
    if (x->dtype == DType::f64) x->dtype = DType::f32;
  }
  return compute(request, result_layout(shapes), DType::f64,
                 [&](const Context& context) { reference(request.call, context); });
}

}  // namespace foveal::python
