#include "cache.hpp"

#include <nanobind/stl/string.h>

#include "errors.hpp"
#include "options.hpp"
#include "origins.hpp"

namespace foveal::python {
namespace {

/// One fp8 scale for each entry of this shape. `per` is as `foveal.quantize` describes it.
std::vector<std::int64_t> scales_shape(const Tensor& x, nb::handle per) {
  constexpr const char* kExpected = "'tensor', 'head', 'token' or a number of channels";
  std::vector<std::int64_t> shape(x.sizes().begin(), x.sizes().end());
  if (!per.is_none() && !nb::isinstance<nb::str>(per)) {
    const std::int64_t channels = to_integer("per", per, kExpected);
    if (channels < 1 || shape.back() % channels != 0) {
      refuse(PyExc_ValueError, "per is {}, expected a divisor of the head size {}", per,
             shape.back());
    }
    shape.back() /= channels;
    return shape;
  }
  const std::string unit = per.is_none() ? "head" : to_text("per", per);
  shape.back() = 1;
  if (unit == "token") return shape;
  if (unit == "head") return {shape.end() - std::min(x.rank, 2), shape.end()};
  if (unit == "tensor") return {};
  refuse(PyExc_ValueError, "per is {!r}, expected {}", per, kExpected);
}

void check_quantizable(const Tensor& x, DType format, nb::handle per, nb::handle scales) {
  if (x.rank == 0) refuse(PyExc_ValueError, "x has no axes, expected [..., d]");
  if (!per.is_none() && !scales.is_none()) {
    refuse(PyExc_ValueError, "per and scales are both given, expected only one");
  }
  if (format == DType::fp8) return;
  if (!per.is_none() || !scales.is_none()) {
    refuse(PyExc_ValueError, "{} is given for {}, whose blocks hold their own scales, expected fp8",
           per.is_none() ? "scales" : "per", name(format));
  }
  if (const std::int64_t channels = x.sizes().back(); channels % block_channels(format) != 0) {
    refuse(PyExc_ValueError, "x has head size {}, expected a multiple of {} for {}", channels,
           block_channels(format), name(format));
  }
}

nb::object call_quantize(nb::handle array, nb::handle format_name, nb::handle per,
                         nb::handle given_scales, nb::handle given_global, nb::handle swizzle) {
  Arrays arrays;
  const Tensor x = arrays.view({"x"}, array);
  const DType format = format_named(format_name);
  check_quantizable(x, format, per, given_scales);
  const ScaleOrder order = to_scale_order("swizzle", swizzle, format);

  const Result data = arrays.allocate(format, x.sizes());
  Cache out{data.tensor};
  Result scales;
  Result global;
  if (!given_scales.is_none()) {
    out.scales = arrays.view({"scales", "f32"}, given_scales);
  } else if (format == DType::fp8) {
    scales = arrays.allocate(DType::f32, scales_shape(x, per));
  } else if (format == DType::nvfp4 || format == DType::fp8_bf16) {
    const Tensor layout = scales_layout(out.data, order);
    scales = arrays.allocate(layout.dtype, layout.sizes());
  }
  if (!given_global.is_none()) {
    out.global_scale = arrays.view({"global_scale", "f32"}, given_global);
  } else if (format == DType::nvfp4) {
    global = arrays.allocate(DType::f32, {});
  }
  if (scales.array) out.scales = scales.tensor;
  if (global.array) out.global_scale = global.tensor;

  const bool fits = given_scales.is_none() && given_global.is_none();
  arrays.run([&](const Context& context) {
    quantize(x, out, fits ? Scaling::fit : Scaling::keep, context);
  });
  nb::object result =
      quantized_type()(arrays.finish(data), format_name,
                       scales.array ? arrays.finish(scales) : nb::borrow(given_scales),
                       global.array ? arrays.finish(global) : nb::borrow(given_global));
  note_origin(result, out, fits);
  return result;
}

nb::object call_dequantize(nb::handle array, nb::handle dtype) {
  Arrays arrays;
  const Cache x = arrays.view_cache("x", array);
  const Result out = arrays.allocate(float_dtype_named(dtype), x.data.sizes());
  arrays.run([&](const Context& context) { dequantize(x, out.tensor, context); });
  return arrays.finish(out);
}

Rotary to_rotary(Arrays& arrays, nb::handle value) {
  constexpr const char* kExpected = "a foveal.Rotary or a pair (cos, sin)";
  if (!is_tuple_or_list(value)) wrong_type("rotary", value, kExpected);
  if (nb::len(value) < 2 || nb::len(value) > 3) {
    refuse(PyExc_ValueError, "rotary has length {}, expected {}", nb::len(value), kExpected);
  }
  return {arrays.view({"rotary's cos"}, value[0]), arrays.view({"rotary's sin"}, value[1]),
          nb::len(value) == 3 && to_flag("rotary's interleaved", value[2])};
}

/// Only scales that the caller gave may saturate.
Cache view_written_cache(Arrays& arrays, const char* name, nb::handle array) {
  Cache cache = arrays.view_cache(name, array, Arrays::Access::write);
  const bool has_scales =
      cache.data.dtype == DType::fp8 ? cache.scales.has_value() : cache.global_scale.has_value();
  cache.may_saturate = has_scales && !has_fitted_scales(cache);
  return cache;
}

/// Spreads fitted scales that tokens share over all tokens, if it can. The stored numbers stay as
/// they are, and new tokens then get scales of their own. Updates `cache`, and tells whether it
/// did.
bool spread_scales(Arrays& arrays, const char* name, nb::handle array, Cache& cache) {
  if (cache.data.rank != Tensor::kMaxRank || !can_replace_scales(array, cache)) return false;
  std::array shape = cache.data.shape;
  shape.back() = 1;
  const nb::object spread = arrays.allocate(DType::f32, shape).array;
  if (!nb::hasattr(spread, "__setitem__")) return false;
  spread[nb::ellipsis()] = array.attr("scales");
  replace_scales(array, cache, spread);
  cache = view_written_cache(arrays, name, array);
  return true;
}

/// A device would find a token beyond fitted scales only as it writes it, so those have to go.
void replace_fitted_scales(Arrays& arrays, const char* name, nb::handle array, Cache& cache) {
  if (!has_fitted_scales(cache) || spread_scales(arrays, name, array, cache)) return;
  refuse(PyExc_ValueError,
         "{} has scales that were fitted to other data, and new tokens could saturate them: make "
         "it with {}",
         name,
         cache.data.dtype == DType::fp8
             ? "per=\"token\", or with calibrated scales="
             : "a calibrated global_scale= of about 2688 over the largest magnitude to come");
}

void run_append(Arrays& arrays, nb::handle k_cache, nb::handle v_cache, Append& call) {
  if (call.k_cache.data.device.kind != DeviceKind::cpu) {
    replace_fitted_scales(arrays, "k_cache", k_cache, call.k_cache);
    if (call.v_cache) replace_fitted_scales(arrays, "v_cache", v_cache, *call.v_cache);
  }
  const auto work = [&](const Context& context) { append(call, context); };
  try {
    return arrays.run(work);
  } catch (const RangeError&) {
    const bool spread_k = spread_scales(arrays, "k_cache", k_cache, call.k_cache);
    const bool spread_v = call.v_cache && spread_scales(arrays, "v_cache", v_cache, *call.v_cache);
    if (!spread_k && !spread_v) throw;
  }
  arrays.run(work);
}

nb::object call_append(nb::handle k_cache, nb::handle v_cache, nb::handle k, nb::handle v,
                       nb::handle kv_lengths, nb::handle page_table, nb::handle q_offsets,
                       nb::handle slots, nb::handle rotary, nb::handle positions, nb::handle q,
                       nb::handle q_out, nb::handle q_positions, nb::handle new_lengths) {
  Arrays arrays;
  Append call;
  call.k_cache = view_written_cache(arrays, "k_cache", k_cache);
  if (!v_cache.is_none()) call.v_cache = view_written_cache(arrays, "v_cache", v_cache);
  call.k = arrays.view({"k"}, k);
  call.v = arrays.view_given({"v"}, v);
  call.kv_lengths = arrays.view_given({"kv_lengths", "int32"}, kv_lengths);
  call.page_table = arrays.view_given({"page_table", "int32"}, page_table);
  call.q_offsets = arrays.view_given({"q_offsets", "int32"}, q_offsets);
  call.slots = arrays.view_given({"slots", "int32 or int64"}, slots);
  if (!rotary.is_none()) call.rotary = to_rotary(arrays, rotary);
  call.positions = arrays.view_given({"positions", "int32 or int64"}, positions);
  call.q = arrays.view_given({"q"}, q);
  call.q_positions = arrays.view_given({"q_positions", "int32 or int64"}, q_positions);
  if (!new_lengths.is_none()) {
    call.new_lengths = arrays.view({"new_lengths", "int32"}, new_lengths, Arrays::Access::write);
  }
  Result turned;
  if (!q_out.is_none()) {
    call.q_out = arrays.view({"q_out"}, q_out, Arrays::Access::write);
  } else if (call.q) {
    turned = arrays.allocate(call.q->dtype, call.q->sizes());
    call.q_out = turned.tensor;
  }
  run_append(arrays, k_cache, v_cache, call);
  return turned.array ? arrays.finish(turned) : nb::borrow(q_out);
}

template <void (*Function)(const Move&, const Context&)>
void call_move(nb::handle k_cache, nb::handle v_cache, nb::handle sources,
               nb::handle destinations) {
  Arrays arrays;
  Move call;
  call.k_cache = arrays.view_cache("k_cache", k_cache, Arrays::Access::write);
  if (!v_cache.is_none())
    call.v_cache = arrays.view_cache("v_cache", v_cache, Arrays::Access::write);
  call.sources = arrays.view({"sources", "int32 or int64"}, sources);
  call.destinations = arrays.view({"destinations", "int32 or int64"}, destinations);
  arrays.run([&](const Context& context) { Function(call, context); });
}

bool call_has_fitted_scales(nb::handle quantized) {
  return has_fitted_scales(Arrays().view_cache("the cache", quantized));
}

void note_fitted_scales(nb::handle quantized) {
  const Cache cache = Arrays().view_cache("the cache", quantized);
  // A shallow copy has the arrays of its original.
  if (!has_fitted_scales(cache)) note_origin(quantized, cache, /*is_fitted=*/true);
}

}  // namespace

nb::object quantize_output(nb::handle plain, nb::handle swizzle, bool batch_invariant) {
  const nb::str format("nvfp4");
  Arrays arrays;
  const Tensor x = arrays.view({"out"}, plain);
  if (x.device.kind == DeviceKind::cpu) {
    const Result data = arrays.allocate(DType::nvfp4, x.sizes());
    const Tensor layout =
        scales_layout(data.tensor, to_scale_order("out_swizzle", swizzle, DType::nvfp4));
    const Result scales = arrays.allocate(layout.dtype, layout.sizes());
    const Cache out{data.tensor, scales.tensor};
    try {
      arrays.run([&](const Context& context) { quantize(x, out, Scaling::fit, context); });
      nb::object result = quantized_type()(data.array, format, scales.array);
      note_origin(result, out, /*is_fitted=*/false);
      return result;
    } catch (const RangeError&) {
      // The result does not fit a global scale of 1, so one is fitted below.
    }
  }
  if (batch_invariant) {
    refuse(PyExc_ValueError,
           "out_global_scale is missing, and one that is fitted to the batch would not be "
           "batch_invariant: give one of about 2688 over the largest magnitude");
  }
  return call_quantize(plain, format, nb::none(), nb::none(), nb::none(), swizzle);
}

void define_cache_functions(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("quantize", call_quantize, any, any, any, any, any, any);
  module.def("has_fitted_scales", call_has_fitted_scales);
  module.def("note_fitted_scales", note_fitted_scales);
  module.def("dequantize", call_dequantize, any, any);
  module.def("append", call_append, any, any, any, any, any, any, any, any, any, any, any, any, any,
             any);
  module.def("copy_pages", call_move<copy_pages>, any, any, any, any);
  module.def("move_tokens", call_move<move_tokens>, any, any, any, any);
}

}  // namespace foveal::python
