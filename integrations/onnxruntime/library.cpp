// A library of custom operators that have the names of ONNX Runtime's own, and so replace them.
#include "library.hpp"

#include "operators.hpp"

namespace foveal::ort {
namespace {

/// ONNX Runtime 1.17, which first lent its threads to custom operators. The API only grows at its
/// end, so any later header serves.
constexpr std::uint32_t kApiVersion = 17;
constexpr std::size_t kOutputs = 4;

/// No exception may cross the ABI.
template <class Work>
OrtStatus* guarded(const OrtApi* api, const Work& work) {
  const auto status = [&](OrtErrorCode code, const std::exception& error) {
    return api->CreateStatus(code, (std::string("Foveal: ") + error.what()).c_str());
  };
  try {
    work();
    return nullptr;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::out_of_memory) return status(ORT_FAIL, error);
    return status(
        error.kind() == ErrorKind::unsupported ? ORT_NOT_IMPLEMENTED : ORT_INVALID_ARGUMENT, error);
  } catch (const std::exception& error) {
    return status(ORT_FAIL, error);
  }
}

/// A session may run one kernel on several threads at once.
template <class Operator>
class Kernel {
 public:
  Kernel(const OrtApi* api, const Definition& definition)
      : api_(api), attributes_(Operator::define(definition)) {
    for (std::size_t i = 0; i < kOutputs; ++i) has_output_[i] = definition.has_output(i);
  }

  OrtStatus* compute(OrtKernelContext* context) const {
    return guarded(api_, [&] {
      Invocation invocation(api_, context, Operator::kInputs);
      typename Operator::Node node = attributes_;
      Operator::bind(invocation, node);
      const onnx::Outputs layouts = output_layouts(node);
      const auto wanted = [&](std::size_t index, const std::optional<Tensor>& layout) {
        return has_output_[index] ? std::optional(invocation.output(index, layout.value()))
                                  : std::nullopt;
      };
      run(node,
          {invocation.output(0, layouts.output), wanted(1, layouts.present_key),
           wanted(2, layouts.present_value), wanted(3, layouts.qk)},
          {.threads = &invocation});
    });
  }

 private:
  const OrtApi* api_;
  typename Operator::Node attributes_;
  std::array<bool, kOutputs> has_output_{};
};

/// An operator that declares no operands, and so matches a node of any types.
template <class Operator>
constexpr OrtCustomOp kernel_of() {
  OrtCustomOp op{};
  op.version = kApiVersion;
  op.GetName = [](const OrtCustomOp*) { return Operator::kName; };
  op.GetExecutionProviderType = [](const OrtCustomOp*) { return "CPUExecutionProvider"; };
  op.GetInputTypeCount = op.GetOutputTypeCount = [](const OrtCustomOp*) { return std::size_t{0}; };
  op.GetInputMemoryType = [](const OrtCustomOp*, std::size_t) { return OrtMemTypeDefault; };
  op.CreateKernelV2 = [](const OrtCustomOp*, const OrtApi* api, const OrtKernelInfo* info,
                         void** kernel) {
    return guarded(api, [&] { *kernel = new Kernel<Operator>(api, {api, info}); });
  };
  op.KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
    return static_cast<const Kernel<Operator>*>(kernel)->compute(context);
  };
  op.KernelDestroy = [](void* kernel) { delete static_cast<Kernel<Operator>*>(kernel); };
  return op;
}

/// An operator with a schema of its own, in which the first input has type `T`, and so have the
/// outputs. The other inputs may have any, so that one which is not served gets an error with its
/// name.
template <class Operator, ONNXTensorElementDataType T>
constexpr OrtCustomOp kTyped = [] {
  OrtCustomOp op = kernel_of<Operator>();
  op.GetInputTypeCount = [](const OrtCustomOp*) { return Operator::kInputs.size(); };
  op.GetOutputTypeCount = [](const OrtCustomOp*) { return kOutputs; };
  op.GetInputType = [](const OrtCustomOp*, std::size_t index) {
    return index == 0 ? T : ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  };
  op.GetOutputType = [](const OrtCustomOp*, std::size_t) { return T; };
  op.GetInputCharacteristic =
      op.GetOutputCharacteristic = [](const OrtCustomOp*, std::size_t index) {
        return index == 0 ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
      };
  return op;
}();

/// The standard operator, for the nodes whose schema dates from `Opset`.
template <int Opset>
constexpr OrtCustomOp kStandard = [] {
  OrtCustomOp op = kernel_of<Standard<Opset>>();
  op.GetStartVersion = op.GetEndVersion = [](const OrtCustomOp*) { return Opset; };
  return op;
}();

OrtCustomOpDomain* make_domain(const OrtApi* api, const char* name,
                               std::initializer_list<const OrtCustomOp*> operators) {
  OrtCustomOpDomain* domain = nullptr;
  check(api, api->CreateCustomOpDomain(name, &domain));
  for (const OrtCustomOp* op : operators) check(api, api->CustomOpDomain_Add(domain, op));
  return domain;
}

/// ONNX Runtime makes one schema for a name, from the first operator that has it, and a node under
/// that schema no longer knows its opset. The first one here is for an opset that no model has, so
/// nodes keep ONNX's own schemas, with their versions and their shape inference.
OrtCustomOpDomain* make_standard_domain(const OrtApi* api) {
  return make_domain(api, "", {&kStandard<1000>, &kStandard<23>, &kStandard<24>, &kStandard<25>});
}

template <class... Operators>
OrtCustomOpDomain* make_microsoft_domain(const OrtApi* api) {
  return make_domain(api, "com.microsoft",
                     {&kTyped<Operators, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT>...,
                      &kTyped<Operators, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16>...,
                      &kTyped<Operators, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16>...});
}

}  // namespace

OrtStatus* register_operators(OrtSessionOptions* options, const OrtApiBase* base, Domains wanted) {
  const OrtApi* api = base->GetApi(kApiVersion);
  if (api == nullptr) {
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "Foveal needs ONNX Runtime 1.17 or newer");
  }
  return guarded(api, [&] {
    // They have to outlive every session, so all sessions share them.
    static OrtCustomOpDomain* const standard = make_standard_domain(api);
    static OrtCustomOpDomain* const microsoft = make_microsoft_domain<MultiHead, GroupQuery>(api);
    check(api, api->AddCustomOpDomain(options, standard));
    if (wanted == Domains::all) check(api, api->AddCustomOpDomain(options, microsoft));
  });
}

}  // namespace foveal::ort
