#include "arrays.hpp"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <unordered_map>

#include "errors.hpp"
#include "memory.hpp"
#include "origins.hpp"

namespace foveal::python {

/// An adapter from foveal/_frameworks.py, with its methods looked up once.
struct Framework {
  explicit Framework(nb::handle adapter)
      : adapter(adapter),
        admit(method("admit")),
        screens(nb::cast<bool>(adapter.attr("screens"))),
        empty(method("empty")),
        empty_like(method("empty_like")),
        mark_written(method("mark_written")),
        dtype_name(method("dtype_name")),
        describe(method("describe")),
        is_mutable(nb::cast<bool>(adapter.attr("is_mutable"))),
        lends_workspace(nb::cast<bool>(adapter.attr("lends_workspace"))) {
    const nb::object capsule = adapter.attr("exchange");
    if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return;
    // Each table of DLPack functions links to that of an older version. Find our major version.
    const auto* table =
        static_cast<const DLPackExchangeAPIHeader*>(nb::borrow<nb::capsule>(capsule).data());
    while (table != nullptr && table->version.major != DLPACK_MAJOR_VERSION) {
      table = table->prev_api;
    }
    const auto* api = reinterpret_cast<const DLPackExchangeAPI*>(table);
    if (api != nullptr && api->dltensor_from_py_object_no_sync != nullptr) exchange = api;
  }

  /// Null if the adapter has none.
  nb::handle method(const char* name) const {
    return nb::getattr(adapter, name, nb::handle()).release();
  }

  /// Refuses the argument, or returns an array whose memory holds its values.
  [[nodiscard]] nb::object admitted(std::string_view name, nb::handle array) const {
    static const nb::handle requires_grad = PyUnicode_InternFromString("requires_grad");
    static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
    const bool passes = screens && nb::getattr(array, requires_grad).is(Py_False) &&
                        array.attr(is_neg)().is(Py_False);
    return passes ? nb::borrow(array) : admit(name, array);
  }

  nb::handle adapter;
  nb::handle admit;
  bool screens;
  nb::handle empty;
  /// A quicker `empty`, for a result that is laid out as the given array is.
  nb::handle empty_like;
  /// Tells a framework that counts an array's changes of one.
  nb::handle mark_written;
  /// Only for NumPy, whose arrays are read as buffers.
  nb::handle dtype_name;
  /// Only for arrays that have no memory that a protocol could point to.
  nb::handle describe;
  const DLPackExchangeAPI* exchange = nullptr;
  bool is_mutable;
  bool lends_workspace;
};

namespace {

using enum DType;

struct NamedDType {
  std::string_view name;
  DType dtype;
};

/// How many of `kDTypes`, from the first, are ones that Foveal computes in.
constexpr int kFloatDTypes = 3;
constexpr std::array kDTypes{NamedDType{"float32", f32},       NamedDType{"bfloat16", bf16},
                             NamedDType{"float16", f16},       NamedDType{"int32", i32},
                             NamedDType{"bool", boolean},      NamedDType{"float64", f64},
                             NamedDType{"float8_e4m3fn", fp8}, NamedDType{"int64", i64}};

constexpr std::array kFormats{fp8, q8_0, q4_0, nvfp4, fp8_bf16, fp8_ds_mla};

/// References in the table are never given back: it outlives the interpreter.
const Framework& framework_of(nb::handle type) {
  static std::unordered_map<PyObject*, Framework> known;
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  nb::object adapter = nb::module_::import_("foveal._frameworks").attr("adapter_for")(type);
  return known.emplace(type.inc_ref().ptr(), Framework(adapter.release())).first->second;
}

/// Whether Python holds this dtype as uint8.
bool is_bytes(DType dtype) {
  return dtype == e8m0 || std::ranges::find(kFormats, dtype) != kFormats.end();
}

bool is_row_major(const Tensor& tensor, DType dtype, std::span<const std::int64_t> shape) {
  if (tensor.dtype != dtype || !std::ranges::equal(tensor.sizes(), shape)) return false;
  std::int64_t step = 1;
  for (int axis = tensor.rank - 1; axis >= 0; step *= shape[axis--]) {
    if (shape[axis] != 1 && tensor.strides[axis] != step) return false;
  }
  return true;
}

bool is_list(nb::handle values) {
  return PyList_Check(values.ptr()) || PyTuple_CheckExact(values.ptr()) ||
         PyRange_Check(values.ptr());
}

/// What a list or a wider array is converted to, as NumPy names it. Null if it is not.
const char* target_dtype(const Parameter& parameter) {
  const std::string_view dtypes = parameter.dtypes;
  if (dtypes == "f32 or q's dtype") return "float32";
  if (dtypes == "int32 or int64") return "int32";
  return dtypes == "int32" || dtypes == "bool" ? parameter.dtypes : nullptr;
}

bool narrows(std::string_view dtype, const Parameter& parameter, std::string_view target) {
  if (dtype == "int64" && std::string_view(parameter.dtypes).ends_with(dtype)) return false;
  if (target == "float32") return dtype == "float64";
  return target == "int32" && dtype != target &&
         (dtype.starts_with("int") || dtype.starts_with("uint"));
}

Tensor typed(const Parameter& parameter, Memory memory) {
  const auto* found = std::ranges::find(kDTypes, memory.dtype, &NamedDType::name);
  if (found == kDTypes.end()) {
    refuse(PyExc_TypeError, "{} has dtype {}, expected {}", parameter.name, memory.dtype,
           parameter.dtypes);
  }
  memory.tensor.dtype = found->dtype;
  return memory.tensor;
}

/// Bytes in a quantized format, with the last axis counting channels.
Tensor formatted(std::string_view name, Memory memory, DType format) {
  // int8 data called fp8, or fp8 data called nvfp4, is another format's.
  const bool holds_e4m3 =
      format == fp8 || format == fp8_bf16 || format == fp8_ds_mla || format == e8m0;
  const bool has_own_dtype = (format == nvfp4 && memory.dtype == "float4_e2m1fn_x2") ||
                             (format == e8m0 && memory.dtype == "float8_e8m0fnu");
  if (!has_own_dtype && memory.dtype != "uint8" && (memory.dtype != "int8" || format == fp8) &&
      (memory.dtype != "float8_e4m3fn" || !holds_e4m3)) {
    refuse(PyExc_TypeError, "{} has {} data of dtype {}, expected uint8", name,
           foveal::name(format), memory.dtype);
  }
  Tensor& tensor = memory.tensor;
  tensor.dtype = format;
  if (format == fp8 || format == e8m0) return tensor;
  // A row that ends in bf16 has more bytes than blocks of fp8 would.
  const std::int64_t surplus = row_bytes(format, 0);
  const std::int64_t block_bytes = row_bytes(format, block_channels(format)) - surplus;
  const std::int64_t bytes = tensor.rank == 0 ? 1 : tensor.shape[tensor.rank - 1];
  if ((bytes - surplus) % block_bytes != 0 || bytes < surplus) {
    refuse(PyExc_ValueError, "{} has rows of {} bytes, expected whole {} blocks of {}", name, bytes,
           foveal::name(format), block_bytes);
  }
  tensor.shape[tensor.rank - 1] = (bytes - surplus) / block_bytes * block_channels(format);
  // Frameworks give an empty array any strides.
  if (tensor.elements() == 0) tensor.strides[tensor.rank - 1] = 1;
  return tensor;
}

}  // namespace

nb::handle quantized_type() {
  static nb::handle type;
  if (!type) type = nb::object(nb::module_::import_("foveal._cache").attr("Quantized")).release();
  return type;
}

bool is_quantized(nb::handle array) {
  return PyObject_TypeCheck(array.ptr(), reinterpret_cast<PyTypeObject*>(quantized_type().ptr())) !=
         0;
}

std::int64_t block_channels(DType format) {
  if (format == fp8) return 1;
  if (format == nvfp4) return 16;
  return format == fp8_bf16 || format == fp8_ds_mla ? 64 : 32;
}

DType format_named(nb::handle format) {
  if (!nb::isinstance<nb::str>(format)) wrong_type("format", format, "a str");
  for (const DType dtype : kFormats) {
    if (name(dtype) == nb::cast<std::string_view>(format)) return dtype;
  }
  refuse(PyExc_ValueError,
         "format is {!r}, expected 'fp8', 'q8_0', 'q4_0', 'nvfp4', 'fp8_bf16' or 'fp8_ds_mla'",
         format);
}

DType float_dtype_named(nb::handle dtype) {
  const auto wanted = nb::cast<std::string_view>(dtype);
  for (const NamedDType& named : std::span(kDTypes).first(kFloatDTypes)) {
    if (wanted == named.name || wanted == name(named.dtype)) return named.dtype;
  }
  refuse(PyExc_TypeError, "dtype is {}, expected float32, float16 or bfloat16", dtype);
}

Memory Arrays::open_exported(std::string_view name, const Framework& framework, nb::handle array) {
  const nb::object stream = nb::steal(PyLong_FromVoidPtr(stream_));
  Memory memory =
      from_capsule(name, kept_.emplace_back(framework.adapter.attr("export")(array, stream)));
  if (memory.tensor.device.kind != DeviceKind::metal) return memory;
  if (!nb::cast<bool>(framework.adapter.attr("awaits_metal"))) {
    refuse(PyExc_ValueError,
           "{} is in a Metal buffer that may yet be written, expected PyTorch's mps tensor, or a "
           "host array and backend='metal'",
           name);
  }
  loans_.push_back(std::move(memory.loan));
  return memory;
}

Memory Arrays::open_admitted(std::string_view name, const Framework& framework, nb::handle array) {
  const bool is_first = !first_;
  if (is_first) {
    first_ = array;
    framework_ = &framework;
  }
  if (framework.describe) return from_description(name, framework.describe(array));
  if (framework.dtype_name) {
    const nb::object dtype = framework.dtype_name(array);
    return from_buffer(name, array, nb::cast<std::string_view>(dtype));
  }
  // The exchange API orders no streams, so it only serves arrays that share the first one's.
  if (framework.exchange != nullptr && (on_host() || framework.exchange == framework_->exchange)) {
    Memory memory = from_exchange(name, array, *framework.exchange);
    const Device device = memory.tensor.device;
    // On Metal it waits for no writes, and PyTorch's has garbled the buffers of views.
    if (device.kind == DeviceKind::metal) return open_exported(name, framework, array);
    if (!is_first || device.kind == DeviceKind::cpu) return memory;
    const DLDeviceType type = device.kind == DeviceKind::cuda ? kDLCUDA : kDLROCM;
    if (framework.exchange->current_work_stream(type, device.index, &stream_) != 0) {
      throw nb::python_error();
    }
    return memory;
  }
  if (is_first) stream_ = PyLong_AsVoidPtr(framework.adapter.attr("stream")(array).ptr());
  return open_exported(name, framework, array);
}

Memory Arrays::open(std::string_view name, nb::handle array, Access access) {
  const Framework& framework = framework_of(array.type());
  const bool is_first = !first_;
  if (is_first) kept_.reserve(8);
  const bool is_screened = framework.screens && tensors_ == Tensors::screened;
  const nb::handle admitted =
      kept_.emplace_back(is_screened ? nb::borrow(array) : framework.admitted(name, array));
  Memory memory;
  try {
    memory = open_admitted(name, framework, admitted);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_BufferError) && !error.matches(PyExc_RuntimeError)) throw;
    const nb::object first_line = nb::str(error.value()).attr("partition")("\n")[0];
    refuse(PyExc_ValueError, "{} has no memory that Foveal can read: {}", name, first_line);
  }
  if (is_first) device_ = memory.tensor.device;
  if (access == Access::write && !(memory.writable && framework.is_mutable && admitted.is(array))) {
    refuse(PyExc_ValueError, "{} cannot be written in place, expected a writable array", name);
  }
  if (access == Access::write && framework.mark_written) written_.push_back(admitted);
  return memory;
}

Tensor Arrays::view(const Parameter& parameter, nb::handle array, Access access) {
  const std::string_view name = parameter.name;
  const bool is_first = !first_;
  const char* target = access == Access::write ? nullptr : target_dtype(parameter);
  Memory memory =
      target != nullptr && !is_first && is_list(array)
          ? open(name, framework_->adapter.attr("from_list")(name, array, target, first_), access)
          : open(name, array, access);
  if (target != nullptr && narrows(memory.dtype, parameter, target)) {
    memory = open(name, framework_of(array.type()).adapter.attr("narrow")(array, target), access);
  }
  const Tensor tensor = typed(parameter, std::move(memory));
  if (is_first && target == nullptr) first_layout_ = tensor;
  return tensor;
}

Cache Arrays::view_cache(std::string_view name, nb::handle array, Access access) {
  if (!is_quantized(array)) {
    return {view({name, "f32, f16, bf16 or a foveal.Quantized"}, array, access), std::nullopt};
  }
  const DType format = format_named(array.attr("format"));
  Cache cache{formatted(name, open(name, array.attr("data"), access), format)};
  if (const nb::object scales = array.attr("scales"); !scales.is_none()) {
    const std::string label = std::string(name) + ".scales";
    cache.scales = format == nvfp4 || format == fp8_bf16
                       ? formatted(label, open(label, scales, access), format == nvfp4 ? fp8 : e8m0)
                       : view({label, "f32"}, scales, access);
  }
  if (const nb::object global = array.attr("global_scale"); !global.is_none()) {
    if (format != nvfp4) {
      refuse(PyExc_ValueError, "{} is {} with a global scale, expected nvfp4", name,
             foveal::name(format));
    }
    cache.global_scale = view({std::string(name) + ".global_scale", "f32"}, global);
  }
  check_wrapping(name, cache);
  if (!on_host() && has_fitted_scales(cache) &&
      nb::cast<bool>(framework_->adapter.attr("is_capturing")(first_))) {
    note_capture(cache);
  }
  return cache;
}

void Arrays::return_numpy() {
  framework_ = &framework_of(nb::module_::import_("numpy").attr("ndarray"));
}

nb::object Arrays::empty(DType dtype, std::span<const std::int64_t> shape) {
  if (framework_->empty_like && first_layout_ && is_row_major(*first_layout_, dtype, shape)) {
    return framework_->empty_like(first_);
  }
  const bool as_bytes = is_bytes(dtype);
  const nb::object sizes = nb::steal(PyTuple_New(std::ssize(shape)));
  for (Py_ssize_t axis = 0; axis < std::ssize(shape); ++axis) {
    const bool counts_bytes = as_bytes && axis == std::ssize(shape) - 1;
    const std::int64_t size = counts_bytes ? row_bytes(dtype, shape[axis]) : shape[axis];
    PyTuple_SetItem(sizes.ptr(), axis, PyLong_FromLongLong(size));
  }
  return framework_->empty(
      first_, sizes,
      as_bytes ? "uint8" : std::ranges::find(kDTypes, dtype, &NamedDType::dtype)->name);
}

Result Arrays::allocate(DType dtype, std::span<const std::int64_t> shape) {
  nb::object array = empty(dtype, shape);
  const Memory memory = open_admitted("the result", framework_of(array.type()), array);
  return {std::move(array),
          is_bytes(dtype) ? formatted("the result", memory, dtype) : typed({"the result"}, memory)};
}

Result Arrays::allocate_like(nb::handle array) {
  nb::object result = framework_->empty_like(array);
  const Tensor tensor = typed({"the result"}, open_admitted("the result", *framework_, result));
  return {std::move(result), tensor};
}

Tensor Arrays::scratch(DType dtype, std::span<const std::int64_t> shape) {
  Tensor tensor = Tensor::contiguous(nullptr, dtype, shape, device_);
  if (framework_->exchange != nullptr) {
    const std::int64_t bytes = row_bytes(dtype, tensor.elements());
    tensor.data = loans_.emplace_back(borrow_bytes(*framework_->exchange, bytes, device_)).get();
    if (tensor.data != nullptr) return tensor;
  }
  // This way is slower, and raises the framework's own error if there is no memory left.
  const nb::gil_scoped_acquire locked;
  const Result result = allocate(dtype, shape);
  kept_.push_back(result.array);
  return result.tensor;
}

Context Arrays::context() {
  Context context{.stream = stream_};
  if (on_host()) context.check_interrupt = check_interrupt;
  if (on_host() || !framework_->lends_workspace) return context;
  // A framework's allocator orders reuse on the stream, and knows when a graph is being captured.
  context.allocate = [this](std::size_t bytes) {
    return scratch(i32, std::array{static_cast<std::int64_t>((bytes + 3) / 4)}).data;
  };
  return context;
}

void Arrays::mark_written() const {
  for (const nb::handle array : written_) framework_of(array.type()).mark_written(array);
}

nb::object Arrays::finish(const Result& result) {
  if (on_host() || framework_->is_mutable) return result.array;
  return framework_->adapter.attr("adopt")(result.array);
}

}  // namespace foveal::python
