#include "options.hpp"

#include <algorithm>
#include <limits>

#include "errors.hpp"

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

double to_real(std::string_view name, nb::handle value) {
  if (!PyFloat_Check(value.ptr()) && !is_number(value, "Real")) wrong_type(name, value, "a float");
  const double real = PyFloat_AsDouble(value.ptr());
  if (PyErr_Occurred() == nullptr) return real;
  PyErr_Clear();
  refuse(PyExc_ValueError, "{} is beyond a float's range, expected a finite f32", name);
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
    if (!given) return;
    request.out = value;
    call.out = request.arrays.view({name, "q's dtype"}, value, Arrays::Access::write);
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
  for (const auto [name, value] : options) {
    read_option(nb::cast<std::string_view>(name), value, *this);
  }
}

bool to_flag(std::string_view name, nb::handle value) {
  if (PyBool_Check(value.ptr())) return value.is(Py_True);
  if (!nb::isinstance(value, nb::module_::import_("numpy").attr("bool_"))) {
    wrong_type(name, value, "a bool");
  }
  return static_cast<bool>(nb::bool_(value));
}

std::int64_t to_integer(std::string_view name, nb::handle value, const char* expected) {
  if (!is_integer(value)) wrong_type(name, value, expected);
  int overflow = 0;
  const std::int64_t integer = PyLong_AsLongLongAndOverflow(nb::int_(value).ptr(), &overflow);
  return overflow == 0 ? integer : overflow * std::numeric_limits<std::int64_t>::max();
}

std::string to_text(std::string_view name, nb::handle value) {
  if (!nb::isinstance<nb::str>(value)) wrong_type(name, value, "a str");
  return std::string(nb::cast<std::string_view>(value));
}

}  // namespace foveal::python
