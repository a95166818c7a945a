// Python's keyword arguments as a `Call`.
#pragma once

#include "arrays.hpp"

namespace foveal::python {

struct Request {
  Arrays arrays;
  Call call;
  /// The caller's `out`, if there is one.
  nb::handle out;
  bool return_lse = false;
  nb::handle out_global_scale = Py_None;
  nb::handle out_swizzle = Py_None;
  /// No fixed global scale suits all results. So without one, `call` is for a plain result, and
  /// nvfp4 is made from that.
  bool defers_nvfp4 = false;
  nb::handle step;
  /// Not a public option: foveal.torch lends the threads of PyTorch through it.
  ThreadPool* threads = nullptr;
  /// Nor is this, the order in memory of a result that is PyTorch's and has four axes.
  bool is_heads_first = false;

  /// An option that is None keeps its default.
  Request(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options,
          Arrays::Tensors tensors = Arrays::Tensors::any);
};

/// The table of options as (name, kind, dtypes), without the scales that a `Quantized` brings.
nb::list list_options();

inline bool is_tuple_or_list(nb::handle value) {
  return nb::isinstance<nb::tuple>(value) || nb::isinstance<nb::list>(value);
}

bool to_flag(std::string_view name, nb::handle value);
/// Only nvfp4 can have its scales swizzled.
ScaleOrder to_scale_order(std::string_view name, nb::handle swizzle, std::optional<DType> format);
/// Saturates, since no limit lies beyond 64 bits.
std::int64_t to_integer(std::string_view name, nb::handle value, const char* expected = "an int");
double to_real(std::string_view name, nb::handle value);
std::string to_text(std::string_view name, nb::handle value);

}  // namespace foveal::python
