#include "memory.hpp"

#include <algorithm>
#include <memory>

#include "errors.hpp"
#include "foveal/metal.hpp"

namespace foveal::python {
namespace {

void check_rank(std::string_view name, int rank) {
  if (rank <= Tensor::kMaxRank) return;
  refuse(PyExc_ValueError, "{} has {} axes, expected at most {}", name, rank, Tensor::kMaxRank);
}

Device device_of(std::string_view name, DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost:
    case kDLROCMHost:
      return {};
    case kDLCUDA:
    case kDLCUDAManaged:
      return {DeviceKind::cuda, device.device_id};
    case kDLROCM:
      return {DeviceKind::hip, device.device_id};
    case kDLMetal:
      return {DeviceKind::metal, 0};
    default:
      refuse(PyExc_ValueError, "{} is on a device of DLPack type {}, expected the host or a GPU",
             name, static_cast<int>(device.device_type));
  }
}

std::string dtype_name(DLDataType dtype) {
  if (dtype.code == kDLFloat4_e2m1fn && dtype.lanes == 2) return "float4_e2m1fn_x2";
  if (dtype.lanes != 1) return "vector";
  // The usual ones, without building their names.
  if (dtype.code == kDLFloat && dtype.bits == 32) return "float32";
  if (dtype.code == kDLBfloat && dtype.bits == 16) return "bfloat16";
  if (dtype.code == kDLInt && dtype.bits == 32) return "int32";
  const std::string bits = std::to_string(dtype.bits);
  switch (dtype.code) {
    case kDLInt:
      return "int" + bits;
    case kDLUInt:
      return "uint" + bits;
    case kDLFloat:
      return "float" + bits;
    case kDLBfloat:
      return "bfloat" + bits;
    case kDLComplex:
      return "complex" + bits;
    case kDLBool:
      return "bool";
    case kDLFloat8_e4m3fn:
      return "float8_e4m3fn";
    case kDLFloat8_e8m0fnu:
      return "float8_e8m0fnu";
    case kDLFloat8_e5m2:
      return "float8_e5m2";
    default:
      return "DLPack code " + std::to_string(dtype.code);
  }
}

Memory from_dlpack(std::string_view name, const DLTensor& source) {
  check_rank(name, source.ndim);
  Tensor tensor =
      Tensor::contiguous(static_cast<std::byte*>(source.data) + source.byte_offset, DType::f32,
                         std::span(source.shape, source.ndim), device_of(name, source.device));
  if (source.strides != nullptr) std::copy_n(source.strides, source.ndim, tensor.strides.begin());
  return {tensor, dtype_name(source.dtype)};
}

/// On Metal, DLPack's `data` is the MTLBuffer itself. An empty tensor may have none.
Memory from_managed(std::string_view name, DLTensor source) {
  if (source.device.device_type != kDLMetal || source.data == nullptr)
    return from_dlpack(name, source);
  std::shared_ptr<std::byte> loan = metal::borrow(source.data);
  source.data = loan.get();
  Memory memory = from_dlpack(name, source);
  memory.loan = std::move(loan);
  return memory;
}

}  // namespace

Memory from_buffer(std::string_view name, nb::handle array, std::string_view dtype) {
  // NumPy has no format string for bf16 and fp8, but describes any array when none is asked for.
  Py_buffer buffer;
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_STRIDES) != 0) throw nb::python_error();
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&buffer, PyBuffer_Release);
  check_rank(name, buffer.ndim);
  Tensor tensor{.data = buffer.buf, .rank = buffer.ndim};
  for (int axis = 0; axis < buffer.ndim; ++axis) {
    tensor.shape[axis] = buffer.shape[axis];
    tensor.strides[axis] = buffer.strides[axis] / std::max<Py_ssize_t>(buffer.itemsize, 1);
  }
  return {tensor, std::string(dtype), buffer.readonly == 0};
}

Memory from_capsule(std::string_view name, nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    return from_managed(
        name, static_cast<DLManagedTensor*>(nb::borrow<nb::capsule>(capsule).data())->dl_tensor);
  }
  const auto* source = static_cast<DLManagedTensorVersioned*>(
      PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
  if (source == nullptr) throw nb::python_error();
  if (source->version.major != DLPACK_MAJOR_VERSION) {
    refuse(PyExc_TypeError, "{} has DLPack version {}, expected 1", name, source->version.major);
  }
  Memory memory = from_managed(name, source->dl_tensor);
  memory.writable =
      (source->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) == 0;
  return memory;
}

Memory from_exchange(std::string_view name, nb::handle array, const DLPackExchangeAPI& api) {
  DLTensor source{};
  if (api.dltensor_from_py_object_no_sync(array.ptr(), &source) != 0) throw nb::python_error();
  return from_dlpack(name, source);
}

Memory from_description(std::string_view name, nb::handle description) {
  using enum DeviceKind;
  Tensor tensor{.data = PyLong_AsVoidPtr(description[0].ptr()),
                .device = {.index = nb::cast<int>(description[2])},
                .rank = static_cast<int>(nb::len(nb::object(description[4])))};
  for (const DeviceKind kind : {cuda, hip, webgpu}) {
    if (foveal::name(kind) == nb::cast<std::string_view>(description[1])) tensor.device.kind = kind;
  }
  check_rank(name, tensor.rank);
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = nb::cast<std::int64_t>(description[4][axis]);
    tensor.strides[axis] = nb::cast<std::int64_t>(description[5][axis]);
  }
  return {tensor, nb::str(nb::object(description[3])).c_str()};
}

std::shared_ptr<std::byte> borrow_bytes(const DLPackExchangeAPI& api, std::int64_t bytes,
                                        Device device) {
  using enum DeviceKind;
  if (device.kind != cpu && device.kind != cuda && device.kind != hip) return {};
  const DLDeviceType type = device.kind == cpu ? kDLCPU : device.kind == cuda ? kDLCUDA : kDLROCM;
  DLTensor wanted{};
  wanted.device = {type, device.index};
  wanted.dtype = {kDLUInt, 8, 1};
  wanted.ndim = 1;
  wanted.shape = &bytes;
  DLManagedTensorVersioned* made = nullptr;
  const auto ignore_error = [](void*, const char*, const char*) {};
  if (api.managed_tensor_allocator(&wanted, &made, nullptr, ignore_error) != 0) return {};
  return {static_cast<std::byte*>(made->dl_tensor.data) + made->dl_tensor.byte_offset,
          [made](std::byte*) { made->deleter(made); }};
}

}  // namespace foveal::python
