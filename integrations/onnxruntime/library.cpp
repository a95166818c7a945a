// A library of custom operators that have the names of ONNX Runtime's own, and so replace them.
#include "library.hpp"

#include "operators.hpp"

namespace foveal::ort {
namespace {

constexpr std::size_t kOutputs = 4;

/// No exception may cross the ABI.
template <class Work>
Status* guarded(const Api* api, const Work& work) {
  const auto status = [&](Code code, const std::exception& error) {
    return CreateStatus(api, code, (std::string("Foveal: ") + error.what()).c_str());
  };
  try {
    work();
    return nullptr;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::out_of_memory) return status(Code::fail, error);
    return status(
        error.kind() == ErrorKind::unsupported ? Code::not_implemented : Code::invalid_argument,
        error);
  } catch (const std::exception& error) {
    return status(Code::fail, error);
  }
}

/// A session may run one kernel on several threads at once.
template <class Operator>
class Kernel {
 public:
  Kernel(const Api* api, const Definition& definition)
      : api_(api), attributes_(Operator::define(definition)) {
    for (std::size_t i = 0; i < kOutputs; ++i) has_output_[i] = definition.has_output(i);
  }

  Status* compute(KernelContext* context) const {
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
  const Api* api_;
  typename Operator::Node attributes_;
  std::array<bool, kOutputs> has_output_{};
};

Presence only_first_required(const CustomOp* /*op*/, std::size_t index) {
  return index == 0 ? Presence::required : Presence::optional;
}

/// The first input has type `T`, and so have the outputs. The other inputs may have any, so that
/// one which is not served gets an error with its name.
template <class Operator, Element T>
constexpr CustomOp kCustomOp{
    .name = [](const CustomOp*) { return Operator::kName; },
    .provider = [](const CustomOp*) { return "CPUExecutionProvider"; },
    .input_type = [](const CustomOp*, std::size_t index) { return index == 0 ? T : Element::any; },
    .input_count = [](const CustomOp*) { return Operator::kInputs.size(); },
    .output_type = [](const CustomOp*, std::size_t) { return T; },
    .output_count = [](const CustomOp*) { return kOutputs; },
    .destroy = [](void* kernel) { delete static_cast<Kernel<Operator>*>(kernel); },
    .input_presence = only_first_required,
    .output_presence = only_first_required,
    .input_memory = [](const CustomOp*, std::size_t) { return 0; },
    .create =
        [](const CustomOp*, const Api* api, const KernelInfo* info, void** kernel) {
          return guarded(api, [&] { *kernel = new Kernel<Operator>(api, {api, info}); });
        },
    .compute =
        [](void* kernel, KernelContext* context) {
          return static_cast<const Kernel<Operator>*>(kernel)->compute(context);
        },
    .first_opset = [](const CustomOp*) { return Operator::kFirstOpset; }};

template <class... Operators>
Domain* make_domain(const Api* api, const char* name) {
  using enum Element;
  Domain* domain = nullptr;
  check(api, CreateCustomOpDomain(api, name, &domain));
  for (const CustomOp* op : {&kCustomOp<Operators, f32>..., &kCustomOp<Operators, f16>...,
                             &kCustomOp<Operators, bf16>...}) {
    check(api, CustomOpDomain_Add(api, domain, op));
  }
  return domain;
}

}  // namespace

Status* register_operators(SessionOptions* options, const ApiBase* base, Domains wanted) {
  const Api* api = base->get_api(kApiVersion);
  if (api == nullptr) {
    return CreateStatus(base->get_api(1), Code::fail, "Foveal needs ONNX Runtime 1.17 or newer");
  }
  return guarded(api, [&] {
    // They have to outlive every session, so all sessions share them.
    static Domain* const standard = make_domain<Standard>(api, "");
    static Domain* const microsoft = make_domain<MultiHead, GroupQuery>(api, "com.microsoft");
    check(api, AddCustomOpDomain(api, options, standard));
    if (wanted == Domains::all) check(api, AddCustomOpDomain(api, options, microsoft));
  });
}

}  // namespace foveal::ort
