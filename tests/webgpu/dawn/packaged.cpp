// wgpudawn keeps Dawn in an extension module of Python's, which shows its functions to Python
// alone. So this starts an interpreter, and asks it.
#include <Python.h>
#include <dlfcn.h>
#include <webgpu.h>

#include <cstdlib>

namespace {

constexpr const char* kEntry =
    "(lambda m: int(m.ffi.cast('uintptr_t', m.ffi.addressof(m.lib, 'wgpuGetProcAddress'))))"
    "(__import__('importlib').import_module('wgpudawn._lib'))";

decltype(&wgpuGetProcAddress) find_entry() {
  // Extension modules look for the interpreter among the global symbols.
  Dl_info interpreter{};
  dladdr(reinterpret_cast<void*>(Py_InitializeFromConfig), &interpreter);
  dlopen(interpreter.dli_fname, RTLD_NOW | RTLD_GLOBAL);

  PyConfig config;
  PyConfig_InitPythonConfig(&config);
  config.install_signal_handlers = 0;
  PyConfig_SetBytesString(&config, &config.executable, FOVEAL_INTERPRETER);
  const PyStatus status = Py_InitializeFromConfig(&config);
  if (PyStatus_Exception(status) != 0) Py_ExitStatusException(status);
  PyObject* names = PyDict_New();
  PyObject* address = PyRun_String(kEntry, Py_eval_input, names, names);
  if (address == nullptr) {
    PyErr_Print();
    std::exit(1);
  }
  return reinterpret_cast<decltype(&wgpuGetProcAddress)>(PyLong_AsVoidPtr(address));
}

}  // namespace

extern "C" __attribute__((visibility("default"))) WGPUProc wgpuGetProcAddress(WGPUStringView name) {
  static const auto entry = find_entry();
  return entry(name);
}
