#include "built_in.hpp"

#include <string>

#include "foveal/trace.hpp"

namespace foveal::ort {
namespace {

/// Null if the node lacks it.
Owned<OrtOpAttr> copy_attribute(const OrtApi* api, const Definition& node, const char* name) {
  OrtOpAttr* copy = nullptr;
  if (const auto integer = node.integer(name)) {
    check(api, api->CreateOpAttr(name, &*integer, 1, ORT_OP_ATTR_INT, &copy));
  } else if (const auto real = node.real(name)) {
    check(api, api->CreateOpAttr(name, &*real, 1, ORT_OP_ATTR_FLOAT, &copy));
  } else if (const std::vector list = node.integers(name); !list.empty()) {
    const auto length = static_cast<int>(list.size());
    check(api, api->CreateOpAttr(name, list.data(), length, ORT_OP_ATTR_INTS, &copy));
  } else if (const auto text = node.text(name)) {
    const auto length = static_cast<int>(text->size());
    check(api, api->CreateOpAttr(name, text->c_str(), length, ORT_OP_ATTR_STRING, &copy));
  }
  return {copy, api->ReleaseOpAttr};
}

std::vector<std::int64_t> output_shape(const Sizes& s, std::size_t index) {
  const auto present = [&](std::int64_t channels) -> std::vector<std::int64_t> {
    const std::int64_t per_element = s.channels_per_element;
    return {s.batch, s.kv_heads, s.capacity, (channels + per_element - 1) / per_element};
  };
  if (index == 1 && s.has_one_present) return {2, s.batch, s.kv_heads, s.capacity, s.d};
  if (index == 1) return present(s.d);
  if (index == 2) return present(s.dv);
  if (index == 3) return {s.batch, s.heads, s.queries, s.keys};
  if (s.is_heads_first) return {s.batch, s.heads, s.queries, s.dv};
  return {s.batch, s.queries, s.heads * s.dv};
}

}  // namespace

BuiltIn::BuiltIn(const OrtApi* api, const Definition& node, const char* name,
                 const Signature& signature)
    : api_(api),
      kernel_(nullptr, api->ReleaseOp),
      inputs_(node.input_count()),
      element_(node.first_element()) {
  for (std::size_t i = 0; i < kOutputs; ++i) outputs_.push_back(node.has_output(i));
  while (!outputs_.empty() && !outputs_.back()) outputs_.pop_back();
  if (signature.version == 0) return;

  std::vector<Owned<OrtOpAttr>> owned;
  std::vector<const OrtOpAttr*> attributes;
  for (const char* attribute : signature.attributes) {
    if (owned.emplace_back(copy_attribute(api, node, attribute))) {
      attributes.push_back(owned.back().get());
    }
  }
  const char* type = signature.type;
  OrtOp* kernel = nullptr;
  // It fails for a dtype or an attribute that the runtime does not serve.
  const auto create = [&](ONNXTensorElementDataType element) {
    return succeeded(
        api, api->CreateOp(node.info(), name, signature.domain, signature.version, &type, &element,
                           1, attributes.data(), static_cast<int>(attributes.size()),
                           static_cast<int>(inputs_), static_cast<int>(outputs_.size()), &kernel));
  };
  if (!create(element_) && element_ == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16) {
    needs_f32_ = create(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
  }
  kernel_.reset(kernel);
}

bool BuiltIn::run(const Invocation& invocation, const Sizes& s, std::string_view why) const {
  if (!kernel_) return false;
  std::vector<const OrtValue*> inputs;
  for (std::size_t i = 0; i < inputs_; ++i) inputs.push_back(invocation.input_value(i));
  // The kernel takes every output before its last as present.
  std::vector<Owned<OrtValue>> unnamed;
  std::vector<OrtValue*> outputs;
  for (std::size_t i = 0; i < outputs_.size(); ++i) {
    const std::vector shape = output_shape(s, i);
    if (outputs_[i]) {
      outputs.push_back(invocation.output_value(i, shape));
      continue;
    }
    const auto element = invocation.element("past_key").value_or(describe(api_, inputs[0]).element);
    outputs.push_back(unnamed.emplace_back(make_value(api_, shape, element)).get());
  }
  OrtStatus* status =
      api_->InvokeOp(invocation.context(), kernel_.get(), inputs.data(), static_cast<int>(inputs_),
                     outputs.data(), static_cast<int>(outputs.size()));
  if (!succeeded(api_, status)) return false;
  if (is_tracing()) {
    const char* dtype = element_ == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT ? "f32" : "f16";
    trace_call({false,
                "cpu",
                dtype,
                s.batch,
                s.queries,
                s.keys,
                s.heads,
                s.kv_heads,
                s.d,
                s.dv,
                {},
                "",
                "Left to ONNX Runtime: " + std::string(why) + "."});
  }
  return true;
}

}  // namespace foveal::ort
