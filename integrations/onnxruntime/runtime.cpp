#include "runtime.hpp"

#include <algorithm>
#include <memory>
#include <string>

#include "foveal/error.hpp"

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
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32:
      return DType::i32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL:
      return DType::boolean;
    default:
      throw Error(ErrorKind::unsupported, std::string(name) + " has ONNX data type " +
                                              std::to_string(static_cast<int>(element)) +
                                              ", expected float, float16, bfloat16, int32 or bool");
  }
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

std::optional<std::int64_t> Definition::integer(const char* attribute) const {
  std::int64_t value = 0;
  if (!succeeded(api_, api_->KernelInfoGetAttribute_int64(info_, attribute, &value))) return {};
  return value;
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

ONNXTensorElementDataType Definition::first_element() const {
  OrtTypeInfo* type = nullptr;
  check(api_, api_->KernelInfo_GetInputTypeInfo(info_, 0, &type));
  const std::unique_ptr<OrtTypeInfo, void (*)(OrtTypeInfo*)> owner(type, api_->ReleaseTypeInfo);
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
  return value;
}

const OrtValue* Invocation::find(std::string_view name) const {
  return input_value(std::ranges::find(names_, name) - names_.begin());
}

std::optional<Invocation::Input> Invocation::read(std::string_view name) const {
  const OrtValue* value = find(name);
  if (value == nullptr) return {};
  OrtTensorTypeAndShapeInfo* info = nullptr;
  check(api_, api_->GetTensorTypeAndShape(value, &info));
  const auto release = [&](OrtTensorTypeAndShapeInfo* owned) {
    api_->ReleaseTensorTypeAndShapeInfo(owned);
  };
  const std::unique_ptr<OrtTensorTypeAndShapeInfo, decltype(release)> owner(info, release);

  std::array<std::int64_t, Tensor::kMaxRank + 1> shape{};
  std::size_t rank = 0;
  check(api_, api_->GetDimensionsCount(info, &rank));
  check(api_, api_->GetDimensions(info, shape.data(), std::min(rank, shape.size())));
  const bool is_packed =
      rank == shape.size() && ((name == "query" && shape[3] == 3 && !has("key")) ||
                               (name == "key" && shape[3] == 2 && !has("value")));
  if (is_packed) shape[--rank - 1] *= shape.back();
  if (rank > Tensor::kMaxRank)
    refuse(name, "has " + std::to_string(rank) + " axes and is not packed, expected at most 4");

  Input input;
  void* data = nullptr;
  check(api_, api_->GetTensorElementType(info, &input.element));
  check(api_, api_->GetTensorMutableData(const_cast<OrtValue*>(value), &data));
  input.tensor = Tensor::contiguous(data, DType::f32, std::span(shape.data(), rank));
  return input;
}

std::optional<Tensor> Invocation::input(std::string_view name) const {
  std::optional<Input> given = read(name);
  if (!given) return {};
  given->tensor.dtype = dtype_of(name, given->element);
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
  return value;
}

Tensor Invocation::output(std::size_t index, Tensor layout) const {
  check(api_, api_->GetTensorMutableData(output_value(index, layout.sizes()), &layout.data));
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
