// The buffers under foveal.webgpu's arrays.
#include "webgpu.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string_view.h>

#include "foveal/webgpu.hpp"
#include "gil.hpp"

namespace foveal::python {
namespace {

namespace nb = nanobind;
using webgpu::Buffer;

template <class Byte>
using Bytes = nb::ndarray<Byte, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
/// A thread that waits for the device must not keep the one that has it from the interpreter.
using Unlocked = nb::call_guard<WithoutGil>;

std::shared_ptr<Buffer> allocate(std::size_t bytes, int device) {
  const WithoutGil unlocked;
  return {new Buffer(bytes, {DeviceKind::webgpu, device}), [](Buffer* buffer) {
            const WithoutGil while_released;
            delete buffer;
          }};
}

struct OwnedBuffer {
  OwnedBuffer(std::size_t bytes, int device) : buffer(allocate(bytes, device)) {}

  std::shared_ptr<Buffer> buffer;
};

double kernel_seconds(int device, const nb::callable& calls) {
  const WithoutGil unlocked;
  return webgpu::kernel_seconds({DeviceKind::webgpu, device}, [&] {
    const nb::gil_scoped_acquire locked;
    calls();
  });
}

}  // namespace

void define_webgpu(nb::module_& module) {
  using Self = const OwnedBuffer&;
  nb::class_<OwnedBuffer>(module, "WebGpuBuffer")
      .def(nb::init<std::size_t, int>())
      .def_prop_ro("address",
                   [](Self self) { return reinterpret_cast<std::uintptr_t>(self.buffer->data()); })
      .def(
          "write",
          [](Self self, const Bytes<const std::uint8_t>& from) {
            self.buffer->write(from.data(), from.size());
          },
          Unlocked())
      .def(
          "read",
          [](Self self, const Bytes<std::uint8_t>& to, std::size_t offset) {
            self.buffer->read(to.data(), to.size(), offset);
          },
          Unlocked());
  module.def("use_webgpu_library", webgpu::use_library);
  module.def("use_dawn", [](std::uintptr_t get_proc_address) {
    webgpu::use_dawn(reinterpret_cast<webgpu::GetProcAddress>(get_proc_address));
  });
  module.def("webgpu_library_name", webgpu::library_name);
  module.def("webgpu_kernel_seconds", kernel_seconds);
}

}  // namespace foveal::python
