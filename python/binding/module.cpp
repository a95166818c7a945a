// foveal._core. The package wraps these functions; records cross as tuples.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <limits>

#include "accuracy.hpp"
#include "attention.hpp"
#include "backward.hpp"
#include "block_mask.hpp"
#include "cache.hpp"
#include "doctor.hpp"
#include "errors.hpp"
#include "fork.hpp"
#include "jax.hpp"
#include "onnx.hpp"
#include "openmp.hpp"
#include "options.hpp"
#include "step.hpp"
#include "torch.hpp"
#include "trace.hpp"
#include "tuning.hpp"
#include "webgpu.hpp"

namespace foveal::python {
namespace {

nb::tuple call_explain(Request& request) {
  const Explanation explanation = explain(request.call);
  nb::list verdicts;
  for (const auto& [route, evidence, accepts, reason] : explanation.verdicts) {
    verdicts.append(nb::make_tuple(route, name(evidence), accepts, reason));
  }
  return nb::make_tuple(explanation.route, name(explanation.device), verdicts);
}

std::size_t call_workspace_bytes(Request& request) { return workspace_bytes(request.call); }

nb::tuple call_merge(const nb::list& outs, const nb::list& lses) {
  if (outs.empty()) refuse(PyExc_ValueError, "outs is empty, expected at least one result");
  if (lses.size() != outs.size()) {
    refuse(PyExc_ValueError, "lses has {} arrays, expected {} like outs", lses.size(), outs.size());
  }
  Arrays arrays;
  std::vector<Part> parts;
  for (std::size_t i = 0; i < outs.size(); ++i) {
    const std::string index = std::to_string(i) + "]";
    parts.push_back(
        {arrays.view({"outs[" + index}, outs[i]), arrays.view({"lses[" + index, "f32"}, lses[i])});
  }
  const Result out = arrays.allocate(parts[0].out.dtype, parts[0].out.sizes());
  const Result lse = arrays.allocate(DType::f32, parts[0].lse.sizes());
  arrays.run([&](const Context& context) { merge(parts, {out.tensor, lse.tensor}, context); });
  return nb::make_tuple(arrays.finish(out), arrays.finish(lse));
}

nb::list list_devices() {
  nb::list all;
  for (const DeviceInfo& info : devices()) {
    all.append(nb::make_tuple(name(info.device), info.name, info.routes));
  }
  return all;
}

nb::list list_routes() {
  nb::list all;
  for (const RouteInfo& info : routes()) {
    all.append(nb::make_tuple(info.name, info.summary, name(info.evidence), info.features));
  }
  return all;
}

void call_set_num_threads(nb::handle value) {
  const std::int64_t count = to_integer("count", value);
  if (count < 0 || count > std::numeric_limits<int>::max()) {
    refuse(PyExc_ValueError, "count is {}, expected a number of threads, or 0", value);
  }
  const WithoutGil unlocked;
  set_num_threads(static_cast<int>(count));
}

void define_openmp_pool(nb::module_& module) {
  const auto create = [](OpenMpPool* pool, std::uintptr_t parallel, int size) {
    new (pool) OpenMpPool(std::bit_cast<OpenMpPool::Parallel>(parallel), size);
  };
  nb::class_<OpenMpPool>(module, "OpenMpPool").def("__init__", create);
  after_fork_in_child([] { OpenMpPool::is_forked = true; });
}

void translate(const std::exception_ptr& thrown, void* unsupported) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyObject* type = PyExc_RuntimeError;
    if (error.kind() == ErrorKind::invalid_value) type = PyExc_ValueError;
    if (error.kind() == ErrorKind::invalid_type) type = PyExc_TypeError;
    if (error.kind() == ErrorKind::unsupported) type = static_cast<PyObject*>(unsupported);
    if (error.kind() == ErrorKind::out_of_memory) type = PyExc_MemoryError;
    PyErr_SetString(type, error.what());
  }
}

/// Defines `name(q, k, v, options)`.
template <auto Answer>
void define_request(nb::module_& module, const char* name) {
  const auto call = [](nb::handle q, nb::handle k, nb::handle v, const nb::dict& options) {
    Request request(q, k, v, options);
    return Answer(request);
  };
  module.def(name, call, nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg());
}

void define(nb::module_& module) {
  PyObject* unsupported = PyErr_NewExceptionWithDoc(
      "foveal.UnsupportedError", "A valid call that no route of the chosen back end serves.",
      PyExc_ValueError, nullptr);
  module.attr("UnsupportedError") = nb::handle(unsupported);
  nb::register_exception_translator(translate, unsupported);

  register_exit_handler();

  module.attr("version") = version();
  module.attr("options") = list_options();
  define_request<call_attention>(module, "attention");
  define_request<call_reference>(module, "reference");
  define_request<call_explain>(module, "explain");
  define_request<call_workspace_bytes>(module, "workspace_bytes");
  module.def("merge", call_merge);
  define_accuracy(module);
  define_backward(module);
  define_block_mask(module);
  define_doctor(module);
  define_step(module);
  define_openmp_pool(module);
  define_torch(module);
  define_trace(module);
  define_tuning(module);
  define_cache_functions(module);
  define_onnx(module);
#ifdef FOVEAL_WITH_XLA
  define_jax(module);
#endif
#ifdef FOVEAL_WITH_WEBGPU
  define_webgpu(module);
#endif
  module.def("check", check, nb::call_guard<WithoutGil>());
  module.def("devices", list_devices);
  module.def("routes", list_routes);
  module.def("num_threads", [] { return num_threads(); });
  module.def("set_num_threads", call_set_num_threads, nb::arg("count").none());
}

}  // namespace
}  // namespace foveal::python

NB_MODULE(_core, module) { foveal::python::define(module); }
