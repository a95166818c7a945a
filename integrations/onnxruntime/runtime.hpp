// A node of ONNX Runtime in Foveal's terms.
#pragma once

#include <onnxruntime_c_api.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "foveal/onnx.hpp"

namespace foveal::ort {

/// The most that an operator has: the result, the two presents and the scores.
inline constexpr std::size_t kOutputs = 4;

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

/// Throws the message of a status that is not success.
void check(const OrtApi* api, OrtStatus* status);
/// Releases the status.
bool succeeded(const OrtApi* api, OrtStatus* status);

struct Description {
  ONNXTensorElementDataType element = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  std::vector<std::int64_t> shape;
  void* data = nullptr;
};

Description describe(const OrtApi* api, const OrtValue* value);
/// An uninitialized tensor.
Owned<OrtValue> make_value(const OrtApi* api, std::span<const std::int64_t> shape,
                           ONNXTensorElementDataType element);

class Widening;

/// A node as a session loads it.
class Definition {
 public:
  Definition(const OrtApi* api, const OrtKernelInfo* info) : api_(api), info_(info) {}

  [[nodiscard]] std::optional<std::int64_t> integer(const char* attribute) const;
  [[nodiscard]] std::int64_t integer(const char* attribute, std::int64_t otherwise) const {
    return integer(attribute).value_or(otherwise);
  }
  /// Empty if it is missing.
  [[nodiscard]] std::vector<std::int64_t> integers(const char* attribute) const;
  [[nodiscard]] std::optional<float> real(const char* attribute) const;
  [[nodiscard]] std::optional<std::string> text(const char* attribute) const;
  [[nodiscard]] std::size_t input_count() const;
  /// An input, if it is a constant in f32 or f16 with two axes.
  [[nodiscard]] std::optional<Tensor> constant_matrix(std::size_t index) const;
  /// Of the first input.
  [[nodiscard]] ONNXTensorElementDataType first_element() const;
  [[nodiscard]] const OrtKernelInfo* info() const { return info_; }
  [[nodiscard]] bool has_output(std::size_t index) const;

 private:
  const OrtApi* api_;
  const OrtKernelInfo* info_;
};

/// One run of a node, and the session's threads while it lasts.
class Invocation final : public ThreadPool {
 public:
  /// `names` are those of the operator's inputs, in order. With a `widening`, f16 values are f32.
  Invocation(const OrtApi* api, OrtKernelContext* context, std::span<const std::string_view> names,
             Widening* widening)
      : api_(api), context_(context), names_(names), widening_(widening) {}

  [[nodiscard]] bool has(std::string_view name) const { return find(name) != nullptr; }
  [[nodiscard]] Tensor required(std::string_view name) const;
  /// An input of five axes comes with its last two as one, and `past` with its first two.
  [[nodiscard]] std::optional<Tensor> input(std::string_view name) const;
  /// The same, but integers come as a copy in f64, which lasts until the next such call.
  [[nodiscard]] std::optional<Tensor> mask(std::string_view name);
  /// An int32 input of one element.
  [[nodiscard]] std::optional<std::int64_t> scalar(std::string_view name) const;
  [[nodiscard]] std::optional<std::span<const std::int64_t>> int64s(std::string_view name) const;
  /// The layout with the output's memory.
  [[nodiscard]] Tensor output(std::size_t index, Tensor layout) const;
  [[nodiscard]] void* output_memory(std::size_t index, std::span<const std::int64_t> shape) const;
  /// A layout in f32 with memory of the session's, which lasts until the next such call.
  [[nodiscard]] Tensor scratch(Tensor layout);

  /// An input of any dtype, for its shape. It has no axes if it is missing.
  [[nodiscard]] Tensor shape(std::string_view name) const;
  [[nodiscard]] std::optional<ONNXTensorElementDataType> element(std::string_view name) const;
  /// Null if the node leaves it out.
  [[nodiscard]] const OrtValue* input_value(std::size_t index) const;
  [[nodiscard]] OrtValue* output_value(std::size_t index,
                                       std::span<const std::int64_t> shape) const;
  [[nodiscard]] OrtKernelContext* context() const { return context_; }

  /// ONNX Runtime does not tell its own count. Workers that it runs late find no work left.
  [[nodiscard]] int size() const override { return num_threads(); }
  void run(int workers, const std::function<void(int)>& work) override;

 private:
  struct Input {
    ONNXTensorElementDataType element = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
    /// Complete but for its dtype.
    Tensor tensor;
  };

  [[nodiscard]] const OrtValue* find(std::string_view name) const;
  [[nodiscard]] std::optional<Input> read(std::string_view name) const;

  const OrtApi* api_;
  OrtKernelContext* context_;
  std::span<const std::string_view> names_;
  Widening* widening_;
  std::optional<std::vector<double>> integers_;
  std::shared_ptr<void> scratch_;
};

}  // namespace foveal::ort
