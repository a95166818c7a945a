// A library of custom operators that have the names of ONNX Runtime's own, and so replace them.
#include "library.hpp"

#include "operators.hpp"
#include "projected.hpp"
#include "widening.hpp"

namespace foveal::ort {
namespace {

/// ONNX Runtime 1.17, which first lent its threads to custom operators. The API only grows at its
/// end, so any later header serves.
constexpr std::uint32_t kApiVersion = 17;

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
      : api_(api),
        attributes_(Operator::define(definition)),
        built_in_(api, definition, Operator::kName, Operator::kBuiltIn),
        has_unknown_input_(definition.input_count() > Operator::kInputs.size()) {
    for (std::size_t i = 0; i < kOutputs; ++i) has_output_[i] = definition.has_output(i);
    if (built_in_.needs_f32()) casts_.emplace(api, definition);
  }

  OrtStatus* compute(OrtKernelContext* context) const {
    return guarded(api_, [&] {
      if (leaves_scores(context) && hand_over(context, "the node outputs its scores")) return;
      try {
        invoke(context, kIsProjected, [&](Invocation& invocation) {
          attend(invocation);
          return true;
        });
      } catch (const Error& error) {
        if (error.kind() == ErrorKind::out_of_memory || !hand_over(context, error.what())) throw;
      }
    });
  }

 private:
  /// Its projection is in f32.
  static constexpr bool kIsProjected = std::is_same_v<Operator, Projected>;

  /// `work` returns whether it has written the outputs.
  template <class Work>
  bool invoke(OrtKernelContext* context, bool in_f32, const Work& work) const {
    std::optional<Widening> widening;
    if (in_f32 && casts_) widening.emplace(api_, context, *casts_);
    Invocation invocation(api_, context, Operator::kInputs, widening ? &*widening : nullptr);
    if (!work(invocation)) return false;
    if (widening) widening->finish();
    return true;
  }

  /// The runtime has the scores in memory anyway, and Foveal would compute them a second time.
  [[nodiscard]] bool leaves_scores(OrtKernelContext* context) const {
    if (!has_output_[3] || casts_) return false;
    if constexpr (std::is_same_v<typename Operator::Node, onnx::Attention>) {
      return !Operator::outputs_hidden_scores({api_, context, Operator::kInputs, nullptr},
                                              attributes_);
    }
    return true;
  }

  /// It refuses a node before it writes anything.
  void attend(Invocation& invocation) const {
    if (has_unknown_input_) {
      throw Error(ErrorKind::unsupported, "the node has an input that is newer than this Foveal");
    }
    if constexpr (kIsProjected) {
      Projected::attend(invocation, attributes_, has_output_[1]);
    } else {
      bind_and_run(invocation);
    }
  }

  void bind_and_run(Invocation& invocation) const {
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
  }

  [[nodiscard]] bool hand_over(OrtKernelContext* context, std::string_view why) const {
    return invoke(context, /*in_f32=*/true, [&](const Invocation& invocation) {
      const std::optional<Sizes> sizes = Operator::sizes(invocation, attributes_);
      return sizes && built_in_.run(invocation, *sizes, why);
    });
  }

  const OrtApi* api_;
  typename Operator::Node attributes_;
  BuiltIn built_in_;
  /// Only if that needs them.
  std::optional<Casts> casts_;
  bool has_unknown_input_;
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

/// An operator for the nodes whose schema dates from `Opset`.
template <class Operator, int Opset>
constexpr OrtCustomOp kVersioned = [] {
  OrtCustomOp op = kernel_of<Operator>();
  op.GetStartVersion = op.GetEndVersion = [](const OrtCustomOp*) { return Opset; };
  return op;
}();

template <int Opset>
constexpr const OrtCustomOp* kStandard = &kVersioned<Standard<Opset>, Opset>;

/// ONNX Runtime makes one schema for a name, from the first operator that has it, and a node under
/// that schema no longer knows its opset. So the first of each name is for an opset that no model
/// has, and nodes keep their own schemas, with their versions and their shape inference.
constexpr int kNoOpset = 1000;

OrtCustomOpDomain* make_domain(const OrtApi* api, const char* name,
                               std::initializer_list<const OrtCustomOp*> operators) {
  OrtCustomOpDomain* domain = nullptr;
  check(api, api->CreateCustomOpDomain(name, &domain));
  for (const OrtCustomOp* op : operators) check(api, api->CustomOpDomain_Add(domain, op));
  return domain;
}

OrtCustomOpDomain* make_standard_domain(const OrtApi* api) {
  return make_domain(api, "", {kStandard<kNoOpset>, kStandard<23>, kStandard<24>, kStandard<25>});
}

template <class... Operators>
OrtCustomOpDomain* make_microsoft_domain(const OrtApi* api) {
  return make_domain(api, "com.microsoft",
                     {&kVersioned<Operators, kNoOpset>..., &kVersioned<Operators, 1>...});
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
    static OrtCustomOpDomain* const microsoft =
        make_microsoft_domain<MultiHead, GroupQuery, Projected>(api);
    check(api, api->AddCustomOpDomain(options, standard));
    if (wanted == Domains::all) check(api, api->AddCustomOpDomain(options, microsoft));
  });
}

}  // namespace foveal::ort
