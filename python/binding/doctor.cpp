#include "doctor.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "foveal/doctor.hpp"
#include "gil.hpp"
#include "os_errors.hpp"

namespace foveal::python {
namespace {

nb::tuple call_check_route(std::string_view route, int device_index) {
  const Checkup checkup = [&] {
    const WithoutGil unlocked;
    return check_route(route, device_index);
  }();
  return nb::make_tuple(name(checkup.device), checkup.cases, checkup.error, checkup.failures,
                        checkup.passed());
}

void call_record_check(std::string_view route, int device_index, bool passed) {
  with_os_errors([&] { record_check(route, device_index, passed); });
}

}  // namespace

void define_doctor(nb::module_& module) {
  module.def("check_route", call_check_route);
  module.def("record_check", call_record_check);
  module.def("has_passed", has_passed);
  module.def("cache_dir", [] { return cache_dir().empty() ? nb::none() : nb::cast(cache_dir()); });
}

}  // namespace foveal::python
