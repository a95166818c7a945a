#include "options.hpp"

#include <limits>

#include "block_mask.hpp"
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

void expect_items(std::string_view name, nb::handle value, size_t count, const char* expected) {
  if (!is_tuple_or_list(value)) wrong_type(name, value, expected);
  if (nb::len(value) == count) return;
  refuse(PyExc_ValueError, "{} has length {}, expected {}", name, nb::len(value), expected);
}

/// Reads a value that is not None into the field of its kind.
struct Reader {
  Arrays& arrays;
  const Option& option;
  nb::handle value;

  void read(bool& flag) const { flag = to_flag(option.name, value); }
  void read(double& real) const { real = to_real(option.name, value); }
  void read(std::int64_t& integer) const { integer = to_integer(option.name, value); }
  void read(std::string& text) const { text = to_text(option.name, value); }
  void read(Tensor& array) const {
    // A seed is not converted, since saturating would make many seeds the same.
    const char* dtypes = option.name == "dropout_seed" ? "int32 [2]" : option.dtypes;
    array = arrays.view({option.name, dtypes}, value);
  }

  void read(decltype(Call::q_start)& q_start) const {
    is_integer(value) ? read(q_start.emplace<std::int64_t>()) : read(q_start.emplace<Tensor>());
  }

  void read(Window& window) const {
    constexpr const char* kExpected = "an int or a pair of ints";
    if (!is_tuple_or_list(value)) {
      window = Window::of(to_integer("window", value, kExpected));
      return;
    }
    if (nb::len(value) != 2)
      refuse(PyExc_ValueError, "window is {}, expected {}", value, kExpected);
    const auto side = [](const char* name, nb::handle given) {
      return given.is_none() ? std::numeric_limits<std::int64_t>::max() : to_integer(name, given);
    };
    window = {side("window[0]", value[0]), side("window[1]", value[1])};
  }

  void read(Segment& extra) const {
    expect_items("extra", value, 3, "a tuple (k, v, indices)");
    extra = {arrays.view_cache("extra's k", value[0]), arrays.view_cache("extra's v", value[1]),
             arrays.view({"extra's indices", "int32"}, value[2])};
  }

  void read(OutRotary& rotary) const {
    expect_items("out_rotary", value, 2, "a pair (cos, sin)");
    rotary = {arrays.view({"out_rotary's cos", option.dtypes}, value[0]),
              arrays.view({"out_rotary's sin", option.dtypes}, value[1])};
  }

  void read(BlockMask& mask) const { mask = to_block_mask(arrays, value); }

  void read(QkvBias& bias) const {
    expect_items("qkv_bias", value, 3, "a tuple (bq, bk, bv)");
    bias = {arrays.view_given({"qkv_bias's q", option.dtypes}, value[0]),
            arrays.view_given({"qkv_bias's k", option.dtypes}, value[1]),
            arrays.view_given({"qkv_bias's v", option.dtypes}, value[2])};
  }

  void read(DType& format) const {
    if (const std::string text = to_text("out_format", value); text != "fp8" && text != "nvfp4") {
      refuse(PyExc_ValueError, "out_format is {!r}, expected 'fp8' or 'nvfp4'", value);
    }
    format = format_named(value);
  }

  template <class T>
  void read(std::optional<T>& field) const {
    read(field.emplace());
  }
};

/// What the package calls each kind of field.
// clang-format off
constexpr const char* kind_of(const bool&) { return "flag"; }
constexpr const char* kind_of(const std::optional<double>&) { return "real"; }
constexpr const char* kind_of(const std::optional<std::int64_t>&) { return "integer"; }
constexpr const char* kind_of(const std::string&) { return "text"; }
constexpr const char* kind_of(const std::optional<Tensor>&) { return "array"; }
constexpr const char* kind_of(const decltype(Call::q_start)&) { return "position"; }
constexpr const char* kind_of(const std::optional<Window>&) { return "window"; }
constexpr const char* kind_of(const std::optional<Segment>&) { return "segment"; }
constexpr const char* kind_of(const std::optional<OutRotary>&) { return "rotary"; }
constexpr const char* kind_of(const std::optional<BlockMask>&) { return "blocks"; }
constexpr const char* kind_of(const QkvBias&) { return "biases"; }
constexpr const char* kind_of(const std::optional<DType>&) { return "format"; }
// clang-format on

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

/// Reads an option that only Python has. Returns whether it is one.
bool read_own_option(std::string_view name, nb::handle value, Request& request) {
  const bool given = !value.is_none();
  if (name == "return_lse") {
    request.return_lse = given && to_flag(name, value);
  } else if (name == "out") {
    if (given) request.out = value;
  } else if (name == "out_swizzle") {
    request.out_swizzle = value;
  } else if (name == "step") {
    if (given && !nb::isinstance<OwnedStep>(value)) wrong_type(name, value, "a foveal.Step");
    if (given) request.step = value;
  } else if (name == "_threads") {
    if (given) request.threads = nb::cast<OpenMpPool&>(value).if_usable();
  } else {
    return false;
  }
  return true;
}

void read_option(std::string_view name, nb::handle value, Request& request) {
  if (read_own_option(name, value, request)) return;
  bool is_known = false;
  const auto read_if_named = [&](const Option& option, auto& field) {
    if (option.is_scales || option.name != name) return;
    is_known = true;
    if (!value.is_none()) Reader{request.arrays, option, value}.read(field);
  };
  for_each_option(read_if_named, request.call);
  if (!is_known) refuse(PyExc_TypeError, "{!r} is not an option of foveal.attention", name);
  if (name == "out_global_scale") request.out_global_scale = value;
}

}  // namespace

Request::Request(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options,
                 Arrays::Tensors tensors)
    : arrays(tensors) {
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

nb::list list_options() {
  nb::list all;
  const auto add = [&](const Option& option, const auto& field) {
    if (!option.is_scales) all.append(nb::make_tuple(option.name, kind_of(field), option.dtypes));
  };
  const Call call;
  for_each_option(add, call);
  return all;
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
