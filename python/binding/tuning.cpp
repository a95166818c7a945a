#include "tuning.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "options.hpp"
#include "os_errors.hpp"

namespace foveal::python {
namespace {

nb::tuple call_tune(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options,
                    double time_limit, nb::handle progress) {
  Request request(q, k, v, options);
  Call& call = request.call;
  Result lse;
  if (request.return_lse) {
    const Tensor layout = result_layout(call);
    lse = request.arrays.allocate(DType::f32, layout.sizes().first(layout.rank - 1));
    call.lse = lse.tensor;
  }
  const auto report = [&](int done, int total) {
    const nb::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (!progress.is_none()) progress(done, total);
  };
  Tuning tuning;
  request.arrays.run([&](const Context& c) { tuning = tune(call, c, {time_limit, report}); });
  nb::list candidates;
  for (const auto& [route, tile, splits, seconds, skipped] : tuning.candidates) {
    candidates.append(nb::make_tuple(route, tile, splits, seconds, skipped));
  }
  return nb::make_tuple(candidates, tuning.winner, tuning.seconds, tuning.saved);
}

nb::tuple get_settings() {
  const Settings now = settings();
  return nb::make_tuple(now.tuning, now.decomposed_tuning, now.score_budget, now.f16_scores,
                        now.tuning_log);
}

}  // namespace

void define_tuning(nb::module_& module) {
  module.def("tune", call_tune, nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg(),
             nb::arg(), nb::arg().none());
  module.def("clear_tuning", [] { with_os_errors(clear_tuning); });
  module.def("settings", get_settings);
  module.def("set_setting", set_setting);
  module.def("setting_texts", setting_texts);
}

}  // namespace foveal::python
