#include "backward.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <bit>

#include "errors.hpp"

namespace foveal::python {
namespace {

bool is_autograd(Caller caller) { return caller == Caller::autograd || caller == Caller::sdpa; }

/// Row-major outputs at aligned addresses that no array has.
class UnusedMemory {
 public:
  explicit UnusedMemory(Device device) : device_(device) {}

  Tensor take(DType dtype, std::span<const std::int64_t> shape) {
    address_ += std::uintptr_t{1} << 48;
    return Tensor::contiguous(std::bit_cast<void*>(address_), dtype, shape, device_);
  }

 private:
  Device device_;
  std::uintptr_t address_ = std::uintptr_t{1} << 60;
};

/// Why the call would be refused, or with `trains` its backward pass. Nothing is computed.
std::optional<std::string> refusal(nb::handle q, nb::handle k, nb::handle v,
                                   const nb::dict& options, bool trains, bool bias_gradient) {
  try {
    const Request request(q, k, v, options);
    workspace_bytes(request.call);
    if (trains) plan_backward(request.call, bias_gradient);
  } catch (const Error& error) {
    return error.what();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError) && !error.matches(PyExc_ValueError)) throw;
    return nb::str(error.value()).c_str();
  }
  return std::nullopt;
}

}  // namespace

BackwardRequest::BackwardRequest(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options,
                                 const nb::tuple& given, Caller caller)
    : forward(q, k, v, options,
              is_autograd(caller) ? Arrays::Tensors::screened : Arrays::Tensors::any),
      caller_(caller) {
  Arrays& arrays = forward.arrays;
  Call& call = forward.call;
  if (forward.out) refuse(PyExc_TypeError, "'out' is not an option of a backward pass");
  if (forward.defers_nvfp4) call.out_format = DType::nvfp4;
  if (is_autograd(caller)) call.route = call.backend = "";
  if (caller == Caller::reference) {
    arrays.return_numpy();
  } else {
    call.out = arrays.view({"out"}, given[0]);
    call.lse = arrays.view({"lse", "f32"}, given[1]);
  }
  gradients_.out = arrays.view({"d_out"}, given[2]);
  gradients_.lse = arrays.view_given({"d_lse", "f32"}, given[3]);

  const auto allocate = [&](int index, const Tensor& like, DType dtype) {
    results_[index] =
        arrays.allocate(caller == Caller::reference ? DType::f64 : dtype, like.sizes());
    return results_[index].tensor;
  };
  const auto of_operand = [&](int index, const Tensor& operand, nb::handle array) {
    if (caller != Caller::sdpa) return allocate(index, operand, operand.dtype);
    // Autograd would copy a leaf's gradient into its order of axes.
    results_[index] = arrays.allocate_like(array);
    return results_[index].tensor;
  };
  const auto if_asked = [&](int index, const char* flag, nb::handle asks, const auto& like) {
    if (!to_flag(flag, asks)) return std::optional<Tensor>();
    if (!like) refuse(PyExc_ValueError, "{} is set without its array, expected both", flag);
    return std::optional(allocate(index, *like, DType::f32));
  };
  gradients_.q = of_operand(0, call.q, q);
  gradients_.k = of_operand(1, call.k, k);
  gradients_.v = of_operand(2, call.v, v);
  gradients_.bias = if_asked(3, "bias_gradient", given[4], call.bias);
  gradients_.sinks = if_asked(4, "sinks_gradient", given[5], call.sinks);
  if (caller != Caller::sdpa) return;
  for (Tensor* x : {&call.q, &call.k, &call.v, &*call.out, &gradients_.q, &gradients_.k,
                    &gradients_.v, &gradients_.out}) {
    *x = swap_heads(*x);
  }
}

nb::tuple BackwardRequest::compute() {
  const auto differentiate = caller_ == Caller::reference ? reference_backward : attention_backward;
  forward.arrays.run([&](Context& context) {
    context.threads = forward.threads;
    differentiate(forward.call, gradients_, context);
  });
  nb::list all;
  for (const Result& result : results_)
    all.append(result.array ? forward.arrays.finish(result) : nb::none());
  return nb::tuple(all);
}

void plan_backward(Call call, bool bias_gradient) {
  UnusedMemory memory(call.q.device);
  const auto like = [&](const Tensor& x) { return memory.take(x.dtype, x.sizes()); };
  const Tensor out = result_layout(call);
  call.out = like(out);
  call.lse = memory.take(DType::f32, out.sizes().first(out.rank - 1));
  Gradients gradients{.out = like(out), .q = like(call.q), .k = like(call.k), .v = like(call.v)};
  if (bias_gradient && call.bias) gradients.bias = memory.take(DType::f32, call.bias->sizes());
  backward_workspace_bytes(call, gradients);
}

void define_backward(nb::module_& module) {
  const auto define = [&](const char* name, Caller caller) {
    const auto call = [caller](nb::handle q, nb::handle k, nb::handle v, const nb::dict& options,
                               const nb::tuple& given) {
      return BackwardRequest(q, k, v, options, given, caller).compute();
    };
    module.def(name, call, nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg(),
               nb::arg());
  };
  define("attention_backward", Caller::library);
  define("reference_backward", Caller::reference);
  module.def("refusal", refusal);
}

}  // namespace foveal::python
