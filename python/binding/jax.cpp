// Handlers for XLA's foreign function interface. They run on its threads, without Python.
#include "jax.hpp"

#include <xla/ffi/api/ffi.h>

#include "foveal/foveal.hpp"

namespace foveal::python {
namespace {

namespace ffi = xla::ffi;
namespace nb = nanobind;

DType dtype_of(ffi::DataType element) {
  switch (element) {
    case ffi::DataType::F32:
      return DType::f32;
    case ffi::DataType::F16:
      return DType::f16;
    case ffi::DataType::BF16:
      return DType::bf16;
    case ffi::DataType::S32:
      return DType::i32;
    case ffi::DataType::PRED:
      return DType::boolean;
    default:
      throw Error(ErrorKind::invalid_type, "an operand has a dtype that Foveal does not read");
  }
}

/// The operands or the results of one call, in turn.
class Buffers {
 public:
  Buffers(ffi::RemainingArgs operands, ffi::RemainingRets results, Device device)
      : operands_(operands), results_(results), device_(device) {}

  Tensor operand() { return tensor_of(checked(operands_.get<ffi::AnyBuffer>(next_operand_++))); }
  Tensor result() { return tensor_of(*checked(results_.get<ffi::AnyBuffer>(next_result_++))); }
  [[nodiscard]] bool has_result() const { return next_result_ < results_.size(); }

 private:
  template <class T>
  static T checked(ffi::ErrorOr<T> found) {
    if (!found.has_value()) throw Error(ErrorKind::invalid_value, "a buffer is missing");
    return found.value();
  }

  [[nodiscard]] Tensor tensor_of(const ffi::AnyBuffer& buffer) const {
    const auto shape = buffer.dimensions();
    return Tensor::contiguous(buffer.untyped_data(), dtype_of(buffer.element_type()),
                              std::span(shape.begin(), shape.size()), device_);
  }

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  Device device_;
  std::size_t next_operand_ = 0;
  std::size_t next_result_ = 0;
};

template <class T>
T attribute(const ffi::Dictionary& attributes, std::string_view name) {
  const ffi::ErrorOr<T> found = attributes.get<T>(name);
  if (!found.has_value()) throw Error(ErrorKind::invalid_value, std::string(name) + " is missing");
  return found.value();
}

/// The operands are q, k and v, and then each array that has an attribute of its name.
Call read_call(Buffers& buffers, const ffi::Dictionary& attributes) {
  Call call{.q = buffers.operand(), .k = buffers.operand(), .v = buffers.operand()};
  for (const auto& [name, array] : {std::pair{"bias", &call.bias},
                                    {"mask", &call.mask},
                                    {"kv_lengths", &call.kv_lengths},
                                    {"key_ranges", &call.key_ranges}}) {
    if (attributes.contains(name)) *array = buffers.operand();
  }
  call.scale = attribute<double>(attributes, "scale");
  call.causal = attribute<bool>(attributes, "causal");
  call.q_start = std::int64_t{0};
  if (attributes.contains("before")) {
    call.window = {attribute<std::int64_t>(attributes, "before"),
                   attribute<std::int64_t>(attributes, "after")};
  }
  return call;
}

void forward(Buffers& buffers, Call& call, const Context& context) {
  call.out = buffers.result();
  if (buffers.has_result()) call.lse = buffers.result();
  attention(call, context);
}

void backward(Buffers& buffers, Call& call, const Context& context) {
  call.out = buffers.operand();
  call.lse = buffers.operand();
  Gradients gradients{.out = buffers.operand(),
                      .q = buffers.result(),
                      .k = buffers.result(),
                      .v = buffers.result()};
  if (buffers.has_result()) gradients.bias = buffers.result();
  attention_backward(call, gradients, context);
}

using Pass = void (*)(Buffers&, Call&, const Context&);

/// No exception may cross the interface.
ffi::Error run(Pass pass, Buffers buffers, const ffi::Dictionary& attributes,
               const Context& context) {
  try {
    Call call = read_call(buffers, attributes);
    pass(buffers, call, context);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("Foveal: ") + error.what());
  }
}

template <Pass ThePass>
XLA_FFI_Error* on_cpu(XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      ffi::Ffi::Bind()
          .RemainingArgs()
          .RemainingRets()
          .Attrs()
          .To([](ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Dictionary attributes) {
            return run(ThePass, {operands, results, {}}, attributes, {});
          })
          .release();
  return handler->Call(frame);
}

template <Pass ThePass>
XLA_FFI_Error* on_cuda(XLA_FFI_CallFrame* frame) {
  static const auto* const handler =
      ffi::Ffi::Bind()
          .Ctx<ffi::PlatformStream<void*>>()
          .Ctx<ffi::DeviceOrdinal>()
          .Ctx<ffi::ScratchAllocator>()
          .RemainingArgs()
          .RemainingRets()
          .Attrs()
          .To([](void* stream, std::int32_t device, ffi::ScratchAllocator scratch,
                 ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Dictionary attributes) {
            // XLA orders the reuse of this memory on the stream.
            const auto allocate = [&](std::size_t bytes) {
              if (const std::optional<void*> memory = scratch.Allocate(bytes)) return *memory;
              throw Error(ErrorKind::out_of_memory, "XLA has no memory left for the workspace");
            };
            return run(ThePass, {operands, results, {DeviceKind::cuda, device}}, attributes,
                       {.stream = stream, .allocate = allocate});
          })
          .release();
  return handler->Call(frame);
}

}  // namespace

void define_jax(nb::module_& module) {
  nb::list handlers;
  const auto add = [&](const char* name, const char* platform, XLA_FFI_Handler* handler) {
    handlers.append(nb::make_tuple(name, platform, nb::capsule(reinterpret_cast<void*>(handler))));
  };
  add("foveal_attention", "cpu", on_cpu<forward>);
  add("foveal_attention_backward", "cpu", on_cpu<backward>);
  add("foveal_attention", "CUDA", on_cuda<forward>);
  add("foveal_attention_backward", "CUDA", on_cuda<backward>);
  module.attr("xla_handlers") = handlers;
}

}  // namespace foveal::python
