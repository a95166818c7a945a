// A node of ONNX Runtime in Foveal's terms.
#pragma once

#include <onnxruntime_c_api.h>

#include <optional>
#include <span>
#include <string_view>

#include "foveal/onnx.hpp"

namespace foveal::ort {

/// Throws the message of a status that is not success.
void check(const OrtApi* api, OrtStatus* status);

/// A node as a session loads it.
class Definition {
 public:
  Definition(const OrtApi* api, const OrtKernelInfo* info) : api_(api), info_(info) {}

  [[nodiscard]] std::int64_t integer(const char* attribute, std::int64_t otherwise) const;
  [[nodiscard]] std::optional<float> real(const char* attribute) const;
  [[nodiscard]] bool has_output(std::size_t index) const;

 private:
  const OrtApi* api_;
  const OrtKernelInfo* info_;
};

/// One run of a node, and the session's threads while it lasts.
class Invocation final : public ThreadPool {
 public:
  /// `names` are those of the operator's inputs, in order.
  Invocation(const OrtApi* api, OrtKernelContext* context, std::span<const std::string_view> names)
      : api_(api), context_(context), names_(names) {}

  [[nodiscard]] bool has(std::string_view name) const { return find(name) != nullptr; }
  [[nodiscard]] Tensor required(std::string_view name) const;
  /// An input of five axes comes with its last two as one.
  [[nodiscard]] std::optional<Tensor> input(std::string_view name) const;
  /// An int32 input of one element.
  [[nodiscard]] std::optional<std::int64_t> scalar(std::string_view name) const;
  [[nodiscard]] std::optional<std::span<const std::int64_t>> int64s(std::string_view name) const;
  /// The layout with the output's memory.
  [[nodiscard]] Tensor output(std::size_t index, Tensor layout) const;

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
};

}  // namespace foveal::ort
