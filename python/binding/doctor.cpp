#include "doctor.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "errors.hpp"
#include "foveal/doctor.hpp"

namespace foveal::python {
namespace {

nb::tuple call_check_route(std::string_view route, int device_index) {
  const Checkup checkup = [&] {
    const nb::gil_scoped_release unlocked;
    return check_route(route, device_index);
  }();
  return nb::make_tuple(name(checkup.device), checkup.cases, checkup.error, checkup.failures,
                        checkup.passed());
}

void call_record_check(std::string_view route, int device_index, bool passed) {
  try {
    record_check(route, device_index, passed);
  } catch (const std::filesystem::filesystem_error& error) {
    const nb::tuple reason = error.path1().empty()
                                 ? nb::make_tuple(error.what())
                                 : nb::make_tuple(error.code().value(), error.code().message(),
                                                  nb::str(nb::cast(error.path1())));
    PyErr_SetObject(PyExc_OSError, reason.ptr());
    throw nb::python_error();
  }
}

}  // namespace

void define_doctor(nb::module_& module) {
  module.def("check_route", call_check_route);
  module.def("record_check", call_record_check);
  module.def("has_passed", has_passed);
  module.def("cache_dir", [] { return cache_dir().empty() ? nb::none() : nb::cast(cache_dir()); });
}

}  // namespace foveal::python
