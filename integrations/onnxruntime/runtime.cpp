#include "runtime.hpp"

#include <algorithm>
#include <memory>
#include <string>

#include "foveal/error.hpp"
#include "widening.hpp"

namespace foveal::ort {
namespace {

[[noreturn]] void refuse(std::string_view name, const std::string& fault) {
  throw Error(ErrorKind::invalid_value, std::string(name) + " " + fault);
}

DType dtype_of(std::string_view name, ONNXTensorElementDataType element) {
  switch (element) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT:
      return DType::f32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16:
      return DType::f16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16:
      return DType::bf16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE:
      return DType::f64;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32:
      return DType::i32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL:
      return DType::boolean;
    default:
      throw Error(ErrorKind::unsupported, std::string(name) + " has ONNX data type " +
                                              std::to_string(static_cast<int>(element)) +
                                              ", expected a float type, int32 or bool");
  }
}

/// Nothing unless the elements are integers.
std::optional<std::vector<double>> integers_of(const Tensor& t, ONNXTensorElementDataType element) {
  const auto as = [&]<class T>(T /*type*/) {
    const auto* first = static_cast<const T*>(t.data);
    return std::vector<double>(first, first + t.elements());
  };
  // clang-format off
  switch (element) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8: return as(std::int8_t{});
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16: return as(std::int16_t{});
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32: return as(std::int32_t{});
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64: return as(std::int64_t{});
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8: return as(std::uint8_t{});
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16: return as(std::uint16_t{});
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32: return as(std::uint32_t{});
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64: return as(std::uint64_t{});
    default: return {};
  }
  // clang-format on
}

}  // namespace

void check(const OrtApi* api, OrtStatus* status) {
  if (status == nullptr) return;
  const std::string message = api->GetErrorMessage(status);
  api->ReleaseStatus(status);
  throw std::runtime_error(message);
}

bool succeeded(const OrtApi* api, OrtStatus* status) {
  if (status != nullptr) api->ReleaseStatus(status);
  return status == nullptr;
}

Description describe(const OrtApi* api, const OrtValue* value) {
  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(api, api->GetTensorTypeAndShape(value, &info));
  const Owned<OrtTensorTypeAndShapeInfo> owner(info, api->ReleaseTensorTypeAndShapeInfo);
  Description found;
  std::size_t rank = 0;
  check(api, api->GetDimensionsCount(info, &rank));
  found.shape.resize(rank);
  check(api, api->GetDimensions(info, found.shape.data(), rank));
  check(api, api->GetTensorElementType(info, &found.element));
  check(api, api->GetTensorMutableData(const_cast<OrtValue*>(value), &found.data));
  return found;
}

Owned<OrtValue> make_value(const OrtApi* api, std::span<const std::int64_t> shape,
                           ONNXTensorElementDataType element) {
  OrtAllocator* allocator = nullptr;
  check(api, api->GetAllocatorWithDefaultOptions(&allocator));
  OrtValue* value = nullptr;
  check(api, api->CreateTensorAsOrtValue(allocator, shape.data(), shape.size(), element, &value));
  return {value, api->ReleaseValue};
}

std::optional<std::int64_t> Definition::integer(const char* attribute) const {
  std::int64_t value = 0;
  if (!succeeded(api_, api_->KernelInfoGetAttribute_int64(info_, attribute, &value))) return {};
  return value;
}

std::vector<std::int64_t> Definition::integers(const char* attribute) const {
  std::size_t size = 0;
  if (!succeeded(api_, api_->KernelInfoGetAttributeArray_int64(info_, attribute, nullptr, &size))) {
    return {};
  }
  std::vector<std::int64_t> values(size);
  check(api_, api_->KernelInfoGetAttributeArray_int64(info_, attribute, values.data(), &size));
  return values;
}

std::optional<float> Definition::real(const char* attribute) const {
  float value = 0;
  if (!succeeded(api_, api_->KernelInfoGetAttribute_float(info_, attribute, &value))) return {};
  return value;
}

std::optional<std::string> Definition::text(const char* attribute) const {
  // The size counts the terminator.
  std::size_t size = 0;
  if (!succeeded(api_, api_->KernelInfoGetAttribute_string(info_, attribute, nullptr, &size))) {
    return {};
  }
  std::string value(size - 1, 0);
  check(api_, api_->KernelInfoGetAttribute_string(info_, attribute, value.data(), &size));
  return value;
}

std::size_t Definition::input_count() const {
  std::size_t count = 0;
  check(api_, api_->KernelInfo_GetInputCount(info_, &count));
  return count;
}

std::optional<Tensor> Definition::constant_matrix(std::size_t index) const {
  int is_constant = 0;
  const OrtValue* value = nullptr;
  check(api_, api_->KernelInfoGetConstantInput_tensor(info_, index, &is_constant, &value));
  if (is_constant == 0) return {};
  const auto [element, shape, data] = describe(api_, value);
  const bool is_float = element == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT ||
                        element == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16;
  if (!is_float || shape.size() != 2) return {};
  return Tensor::contiguous(data, dtype_of("a constant", element), shape);
}

ONNXTensorElementDataType Definition::first_element() const {
  OrtTypeInfo* type = nullptr;
  check(api_, api_->KernelInfo_GetInputTypeInfo(info_, 0, &type));
  const Owned<OrtTypeInfo> owner(type, api_->ReleaseTypeInfo);
  const OrtTensorTypeAndShapeInfo* tensor = nullptr;
  check(api_, api_->CastTypeInfoToTensorInfo(type, &tensor));
  ONNXTensorElementDataType element = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  if (tensor != nullptr) check(api_, api_->GetTensorElementType(tensor, &element));
  return element;
}

bool Definition::has_output(std::size_t index) const {
  std::size_t count = 0;
  check(api_, api_->KernelInfo_GetOutputCount(info_, &count));
  if (index >= count) return false;
  // An output that is left out has an empty name, whose size counts the terminator.
  std::size_t size = 0;
  check(api_, api_->KernelInfo_GetOutputName(info_, index, nullptr, &size));
  return size > 1;
}

const OrtValue* Invocation::input_value(std::size_t index) const {
  const OrtValue* value = nullptr;
  check(api_, api_->KernelContext_GetInput(context_, index, &value));
  return value != nullptr && widening_ != nullptr ? widening_->of_input(value) : value;
}

const OrtValue* Invocation::find(std::string_view name) const {
  return input_value(std::ranges::find(names_, name) - names_.begin());
}

std::optional<Invocation::Input> Invocation::read(std::string_view name) const {
  const OrtValue* value = find(name);
  if (value == nullptr) return {};
  auto [element, shape, data] = describe(api_, value);
  if (shape.size() == Tensor::kMaxRank + 1) {
    const bool is_packed = (name == "query" && shape[3] == 3 && !has("key")) ||
                           (name == "key" && shape[3] == 2 && !has("value"));
    if (is_packed || (name == "past" && shape[0] == 2)) {
      const auto first = shape.begin() + (is_packed ? 3 : 0);
      first[1] *= first[0];
      shape.erase(first);
    }
  }
  if (shape.size() > Tensor::kMaxRank) {
    refuse(name,
           "has " + std::to_string(shape.size()) + " axes and is not packed, expected at most 4");
  }
  return Input{element, Tensor::contiguous(data, DType::f32, shape)};
}

std::optional<Tensor> Invocation::input(std::string_view name) const {
  std::optional<Input> given = read(name);
  if (!given) return {};
  given->tensor.dtype = dtype_of(name, given->element);
  return given->tensor;
}

std::optional<Tensor> Invocation::mask(std::string_view name) {
  std::optional<Input> given = read(name);
  if (!given) return {};
  integers_ = integers_of(given->tensor, given->element);
  if (!integers_) return input(name);
  given->tensor.data = integers_->data();
  given->tensor.dtype = DType::f64;
  return given->tensor;
}

Tensor Invocation::required(std::string_view name) const {
  const std::optional<Tensor> given = input(name);
  if (!given) refuse(name, "is missing");
  return *given;
}

std::optional<std::int64_t> Invocation::scalar(std::string_view name) const {
  const std::optional<Input> given = read(name);
  if (!given) return {};
  if (given->element != ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32 || given->tensor.elements() != 1)
    refuse(name, "is not one int32");
  return *static_cast<const std::int32_t*>(given->tensor.data);
}

std::optional<std::span<const std::int64_t>> Invocation::int64s(std::string_view name) const {
  const std::optional<Input> given = read(name);
  if (!given) return {};
  if (given->element != ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64) refuse(name, "is not int64");
  return std::span(static_cast<const std::int64_t*>(given->tensor.data), given->tensor.elements());
}

Tensor Invocation::shape(std::string_view name) const {
  return read(name).value_or(Input{}).tensor;
}

std::optional<ONNXTensorElementDataType> Invocation::element(std::string_view name) const {
  const std::optional<Input> given = read(name);
  return given ? std::optional(given->element) : std::nullopt;
}

OrtValue* Invocation::output_value(std::size_t index, std::span<const std::int64_t> shape) const {
  OrtValue* value = nullptr;
  check(api_, api_->KernelContext_GetOutput(context_, index, shape.data(), shape.size(), &value));
  return widening_ != nullptr ? widening_->of_output(value) : value;
}

void* Invocation::output_memory(std::size_t index, std::span<const std::int64_t> shape) const {
  void* data = nullptr;
  check(api_, api_->GetTensorMutableData(output_value(index, shape), &data));
  return data;
}

Tensor Invocation::output(std::size_t index, Tensor layout) const {
  layout.data = output_memory(index, layout.sizes());
  return layout;
}

Tensor Invocation::scratch(Tensor layout) {
  const OrtMemoryInfo* host = nullptr;
  check(api_, api_->GetTensorMemoryInfo(input_value(0), &host));
  OrtAllocator* found = nullptr;
  check(api_, api_->KernelContext_GetAllocator(context_, host, &found));
  const std::shared_ptr<OrtAllocator> allocator(found, api_->ReleaseAllocator);
  const std::size_t bytes = std::max<std::int64_t>(layout.elements(), 1) * sizeof(float);
  check(api_, api_->AllocatorAlloc(found, bytes, &layout.data));
  if (layout.data == nullptr) throw std::bad_alloc();
  scratch_.reset(layout.data, [allocator](void* data) { allocator->Free(allocator.get(), data); });
  return layout;
}

void Invocation::run(int workers, const std::function<void(int)>& work) {
  using Work = std::function<void(int)>;
  const auto call = [](void* job, std::size_t worker) {
    (*static_cast<const Work*>(job))(static_cast<int>(worker));
  };
  check(api_,
        api_->KernelContext_ParallelFor(context_, call, workers, 0, const_cast<Work*>(&work)));
}

}  // namespace foveal::ort
