#include "options.hpp"

#include <algorithm>
#include <limits>

#include "errors.hpp"
#include "openmp.hpp"
#include "step.hpp"

namespace foveal::python {
namespace {

/// Arrays have `__index__` and `__float__` too, but reading one could wait for its device.
bool is_number(nb::handle value, const char* kind) {
  return !PyBool_Check(value.ptr()) &&
         nb::isinstance(value, nb::module_::import_("numbers").attr(kind));
}

bool is_integer(nb::handle value) {
  return PyLong_CheckExact(value.ptr()) || is_number(value, "Integral");
}

Window to_window(nb::handle value) {
  constexpr const char* kExpected = "an int or a pair of ints";
  if (!is_tuple_or_list(value)) return Window::of(to_integer("window", value, kExpected));
  if (nb::len(value) != 2) refuse(PyExc_ValueError, "window is {}, expected {}", value, kExpected);
  return {to_integer("window[0]", value[0]), to_integer("window[1]", value[1])};
}

struct ArrayOption {
  Parameter parameter;
  std::optional<Tensor> Call::*field;
};

constexpr std::array kArrayOptions{
    ArrayOption{{"key_ranges", "int32"}, &Call::key_ranges},
    ArrayOption{{"mask", "bool"}, &Call::mask},
    ArrayOption{{"bias", "f32 or q's dtype"}, &Call::bias},
    ArrayOption{{"alibi", "f32 or q's dtype"}, &Call::alibi},
    ArrayOption{{"sinks", "f32 or q's dtype"}, &Call::sinks},
    ArrayOption{{"kv_lengths", "int32"}, &Call::kv_lengths},
    ArrayOption{{"q_offsets", "int32"}, &Call::q_offsets},
    ArrayOption{{"kv_offsets", "int32"}, &Call::kv_offsets},
    ArrayOption{{"page_table", "int32"}, &Call::page_table},
    ArrayOption{{"indices", "int32"}, &Call::indices},
};

void expect_items(std::string_view name, nb::handle value, size_t count, const char* expected) {
  if (!is_tuple_or_list(value)) wrong_type(name, value, expected);
  if (nb::len(value) == count) return;
  refuse(PyExc_ValueError, "{} has length {}, expected {}", name, nb::len(value), expected);
}

Segment to_segment(Arrays& arrays, nb::handle value) {
  expect_items("extra", value, 3, "a tuple (k, v, indices)");
  return {arrays.view_cache("extra's k", value[0]), arrays.view_cache("extra's v", value[1]),
          arrays.view({"extra's indices", "int32"}, value[2])};
}

OutRotary to_out_rotary(Arrays& arrays, nb::handle value) {
  expect_items("out_rotary", value, 2, "a pair (cos, sin)");
  return {arrays.view({"out_rotary's cos", "f32 or q's dtype"}, value[0]),
          arrays.view({"out_rotary's sin", "f32 or q's dtype"}, value[1])};
}

QkvBias to_qkv_bias(Arrays& arrays, nb::handle value) {
  expect_items("qkv_bias", value, 3, "a tuple (bq, bk, bv)");
  return {arrays.view_given({"qkv_bias's q", "f32 or q's dtype"}, value[0]),
          arrays.view_given({"qkv_bias's k", "f32 or q's dtype"}, value[1]),
          arrays.view_given({"qkv_bias's v", "f32 or q's dtype"}, value[2])};
}

DType to_out_format(nb::handle value) {
  const std::string format = to_text("out_format", value);
  if (format == "fp8" || format == "nvfp4") return format_named(value);
  refuse(PyExc_ValueError, "out_format is {!r}, expected 'fp8' or 'nvfp4'", value);
}

/// A quantized `out` brings its format and its scales.
void read_out(Request& request) {
  Call& call = request.call;
  if (!request.out_swizzle.is_none() && to_flag("out_swizzle", request.out_swizzle)) {
    refuse(PyExc_ValueError, "out_swizzle and out are both given, expected only one");
  }
  if (!is_quantized(request.out)) {
    if (call.out_format) wrong_type("out", request.out, "a foveal.Quantized with out_format");
    call.out = request.arrays.view({"out", "q's dtype"}, request.out, Arrays::Access::write);
    return;
  }
  if (call.out_global_scale) {
    refuse(PyExc_ValueError, "out_global_scale and out are both given, expected only one");
  }
  const Cache out = request.arrays.view_cache("out", request.out, Arrays::Access::write);
  call.out = out.data;
  call.out_scales = out.scales;
  call.out_global_scale = out.global_scale;
  call.out_format = call.out_format.value_or(out.data.dtype);
}

void read_option(std::string_view name, nb::handle value, Request& request) {
  Call& call = request.call;
  const bool given = !value.is_none();
  if (name == "causal") {
    call.causal = given && to_flag(name, value);
  } else if (name == "return_lse") {
    request.return_lse = given && to_flag(name, value);
  } else if (name == "batch_invariant") {
    call.batch_invariant = given && to_flag(name, value);
  } else if (name == "scale" || name == "softcap") {
    if (given) (name == "scale" ? call.scale : call.softcap) = to_real(name, value);
  } else if (name == "backend" || name == "route") {
    if (given) (name == "backend" ? call.backend : call.route) = to_text(name, value);
  } else if (name == "window") {
    if (given) call.window = to_window(value);
  } else if (name == "max_q") {
    if (given) call.max_q = to_integer(name, value);
  } else if (name == "q_start") {
    if (given && is_integer(value)) {
      call.q_start = to_integer(name, value);
    } else if (given) {
      call.q_start = request.arrays.view({name, "int32"}, value);
    }
  } else if (name == "out") {
    if (given) request.out = value;
  } else if (name == "extra") {
    if (given) call.extra = to_segment(request.arrays, value);
  } else if (name == "qkv_bias") {
    if (given) call.qkv_bias = to_qkv_bias(request.arrays, value);
  } else if (name == "out_rotary") {
    if (given) call.out_rotary = to_out_rotary(request.arrays, value);
  } else if (name == "out_format") {
    if (given) call.out_format = to_out_format(value);
  } else if (name == "out_swizzle") {
    request.out_swizzle = value;
  } else if (name == "out_global_scale") {
    request.out_global_scale = value;
    if (given) call.out_global_scale = request.arrays.view({name, "f32"}, value);
  } else if (name == "step") {
    if (given && !nb::isinstance<OwnedStep>(value)) wrong_type(name, value, "a foveal.Step");
    if (given) request.step = value;
  } else if (name == "_threads") {
    if (given) request.threads = nb::cast<OpenMpPool&>(value).if_usable();
  } else {
    const auto is_named = [&](const ArrayOption& option) { return option.parameter.name == name; };
    const auto* option = std::ranges::find_if(kArrayOptions, is_named);
    if (option == kArrayOptions.end()) {
      refuse(PyExc_TypeError, "{!r} is not an option of foveal.attention", name);
    }
    if (given) call.*option->field = request.arrays.view(option->parameter, value);
  }
}

}  // namespace

Request::Request(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options) {
  const Cache queries = arrays.view_cache("q", q);
  const Cache keys = arrays.view_cache("k", k);
  const Cache values = arrays.view_cache("v", v);
  call.q = queries.data;
  call.q_scales = queries.scales;
  call.k = keys.data;
  call.k_scales = keys.scales;
  call.v = values.data;
  call.v_scales = values.scales;
  call.k_global_scale = keys.global_scale;
  call.v_global_scale = values.global_scale;
  for (const auto [name, value] : options) {
    read_option(nb::cast<std::string_view>(name), value, *this);
  }
  if (out) read_out(*this);
  defers_nvfp4 = !out && call.out_format == DType::nvfp4 && !call.out_global_scale;
  if (!defers_nvfp4) return;
  // Refuses a head size that the format cannot hold.
  result_layout(call);
  call.out_format.reset();
}

bool to_flag(std::string_view name, nb::handle value) {
  if (PyBool_Check(value.ptr())) return value.is(Py_True);
  if (!nb::isinstance(value, nb::module_::import_("numpy").attr("bool_"))) {
    wrong_type(name, value, "a bool");
  }
  return static_cast<bool>(nb::bool_(value));
}

ScaleOrder to_scale_order(std::string_view name, nb::handle swizzle, std::optional<DType> format) {
  if (swizzle.is_none() || !to_flag(name, swizzle)) return ScaleOrder::plain;
  if (format != DType::nvfp4)
    refuse(PyExc_ValueError, "{} is given, expected the format nvfp4 with it", name);
  return ScaleOrder::swizzled;
}

std::int64_t to_integer(std::string_view name, nb::handle value, const char* expected) {
  if (!is_integer(value)) wrong_type(name, value, expected);
  int overflow = 0;
  const std::int64_t integer = PyLong_AsLongLongAndOverflow(nb::int_(value).ptr(), &overflow);
  return overflow == 0 ? integer : overflow * std::numeric_limits<std::int64_t>::max();
}

double to_real(std::string_view name, nb::handle value) {
  if (!PyFloat_Check(value.ptr()) && !is_number(value, "Real")) wrong_type(name, value, "a float");
  const double real = PyFloat_AsDouble(value.ptr());
  if (PyErr_Occurred() == nullptr) return real;
  PyErr_Clear();
  refuse(PyExc_ValueError, "{} is beyond a float's range, expected a finite f32", name);
}

std::string to_text(std::string_view name, nb::handle value) {
  if (!nb::isinstance<nb::str>(value)) wrong_type(name, value, "a str");
  return std::string(nb::cast<std::string_view>(value));
}

}  // namespace foveal::python
