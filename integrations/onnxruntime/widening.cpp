#include "widening.hpp"

#include <array>

namespace foveal::ort {
namespace {

constexpr auto kF32 = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
constexpr auto kF16 = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16;

Owned<OrtOp> make_cast(const OrtApi* api, const Definition& node, ONNXTensorElementDataType from,
                       ONNXTensorElementDataType to) {
  constexpr int kOpset = 13;
  const std::int64_t target = to;
  OrtOpAttr* attribute = nullptr;
  check(api, api->CreateOpAttr("to", &target, 1, ORT_OP_ATTR_INT, &attribute));
  const Owned<OrtOpAttr> owner(attribute, api->ReleaseOpAttr);
  std::array names{"T1", "T2"};
  const std::array types{from, to};
  OrtOp* kernel = nullptr;
  check(api, api->CreateOp(node.info(), "Cast", "", kOpset, names.data(), types.data(), 2,
                           &attribute, 1, 1, 1, &kernel));
  return {kernel, api->ReleaseOp};
}

}  // namespace

Casts::Casts(const OrtApi* api, const Definition& node)
    : api_(api),
      to_f32_(make_cast(api, node, kF16, kF32)),
      to_f16_(make_cast(api, node, kF32, kF16)) {}

void Casts::run(OrtKernelContext* context, const OrtValue* from, OrtValue* to) const {
  const Owned<OrtOp>& cast = describe(api_, to).element == kF32 ? to_f32_ : to_f16_;
  check(api_, api_->InvokeOp(context, cast.get(), &from, 1, &to, 1));
}

Owned<OrtValue> Widening::copy_of(const OrtValue* value) const {
  const Description given = describe(api_, value);
  if (given.element != kF16) return {nullptr, api_->ReleaseValue};
  return make_value(api_, given.shape, kF32);
}

const OrtValue* Widening::of_input(const OrtValue* value) {
  auto found = inputs_.find(value);
  if (found == inputs_.end()) {
    found = inputs_.emplace(value, copy_of(value)).first;
    if (found->second) casts_.run(context_, value, found->second.get());
  }
  return found->second ? found->second.get() : value;
}

OrtValue* Widening::of_output(OrtValue* value) {
  const Owned<OrtValue>& copy = outputs_.insert_or_assign(value, copy_of(value)).first->second;
  return copy ? copy.get() : value;
}

void Widening::finish() const {
  for (const auto& [output, copy] : outputs_) {
    if (copy) casts_.run(context_, copy.get(), output);
  }
}

}  // namespace foveal::ort
