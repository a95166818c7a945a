#include "trace.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "errors.hpp"
#include "foveal/trace.hpp"

namespace foveal::python {
namespace {

nb::list list_calls(const Trace& trace, std::size_t first) {
  const auto texts = [](const std::vector<std::string>& all) { return nb::tuple(nb::cast(all)); };
  const auto or_none = [](const std::string& text) {
    return text.empty() ? nb::none() : nb::cast(text);
  };
  nb::list all;
  for (const TracedCall& c : trace.calls(first)) {
    all.append(nb::make_tuple(or_none(c.route), or_none(c.reason), c.is_backward, c.device, c.dtype,
                              c.b, c.sq, c.sk, c.h, c.hkv, c.d, c.dv, texts(c.features),
                              texts(c.hints)));
  }
  return all;
}

void trace_left_call(std::string reason, std::string device, std::string dtype,
                     const std::array<std::int64_t, 7>& sizes, std::vector<std::string> features) {
  const auto [b, sq, sk, h, hkv, d, dv] = sizes;
  trace_call({false, std::move(device), std::move(dtype), b, sq, sk, h, hkv, d, dv,
              std::move(features), "", std::move(reason)});
}

}  // namespace

void define_trace(nb::module_& module) {
  nb::class_<Trace>(module, "Trace")
      .def(nb::init<>())
      .def("stop", &Trace::stop)
      .def("calls", list_calls)
      .def("summary", &Trace::summary)
      .def("workload_table", &Trace::workload_table);
  module.def("is_tracing", is_tracing);
  module.def("trace_left_call", trace_left_call);
}

}  // namespace foveal::python
