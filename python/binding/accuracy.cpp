#include "accuracy.hpp"

#include "foveal/accuracy.hpp"
#include "options.hpp"

namespace foveal::python {
namespace {

void create_check(AccuracyCheck* check, nb::handle q, nb::handle k, nb::handle v,
                  const nb::dict& options, std::int64_t rows) {
  Request request(q, k, v, options);
  if (request.defers_nvfp4) request.call.out_format = DType::nvfp4;
  request.arrays.run(
      [&](const Context& context) { new (check) AccuracyCheck(request.call, rows, context); });
}

nb::tuple call_check(const AccuracyCheck& check, nb::handle out) {
  Arrays arrays;
  const Accuracy a = check(arrays.view({"out"}, out));
  return nb::make_tuple(a.rows, a.mean_error, a.worst_error, a.bound, a.share);
}

nb::list call_sequence_shapes(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options) {
  const Request request(q, k, v, options);
  nb::list shapes;
  for (const auto& [queries, keys, q_start] : sequence_shapes(request.call)) {
    shapes.append(nb::make_tuple(queries, keys, q_start));
  }
  return shapes;
}

}  // namespace

void define_accuracy(nb::module_& module) {
  nb::class_<AccuracyCheck>(module, "AccuracyCheck")
      .def("__init__", create_check)
      .def("__call__", call_check);
  module.def("sequence_shapes", call_sequence_shapes);
}

}  // namespace foveal::python
