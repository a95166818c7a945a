#include "backward.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <bit>

#include "errors.hpp"
#include "options.hpp"

namespace foveal::python {
namespace {

/// `given` is (out, lse, d_out, d_lse, bias_gradient, sinks_gradient).
template <bool IsReference>
nb::tuple differentiate(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options,
                        const nb::tuple& given) {
  Request request(q, k, v, options);
  Arrays& arrays = request.arrays;
  Call& call = request.call;
  if (request.out) refuse(PyExc_TypeError, "'out' is not an option of a backward pass");
  if (request.defers_nvfp4) call.out_format = DType::nvfp4;
  if (IsReference) {
    arrays.return_numpy();
  } else {
    call.out = arrays.view({"out"}, given[0]);
    call.lse = arrays.view({"lse", "f32"}, given[1]);
  }
  Gradients gradients{.out = arrays.view({"d_out"}, given[2]),
                      .lse = arrays.view_given({"d_lse", "f32"}, given[3])};

  std::array<Result, 5> results;
  const auto allocate = [&](int index, const Tensor& like, DType dtype) {
    results[index] = arrays.allocate(IsReference ? DType::f64 : dtype, like.sizes());
    return results[index].tensor;
  };
  const auto if_asked = [&](int index, const char* flag, nb::handle asks, const auto& like) {
    if (!to_flag(flag, asks)) return std::optional<Tensor>();
    if (!like) refuse(PyExc_ValueError, "{} is set without its array, expected both", flag);
    return std::optional(allocate(index, *like, DType::f32));
  };
  gradients.q = allocate(0, call.q, call.q.dtype);
  gradients.k = allocate(1, call.k, call.k.dtype);
  gradients.v = allocate(2, call.v, call.v.dtype);
  gradients.bias = if_asked(3, "bias_gradient", given[4], call.bias);
  gradients.sinks = if_asked(4, "sinks_gradient", given[5], call.sinks);
  arrays.run([&](Context& context) {
    context.threads = request.threads;
    (IsReference ? reference_backward : attention_backward)(call, gradients, context);
  });
  nb::list all;
  for (const Result& result : results)
    all.append(result.array ? arrays.finish(result) : nb::none());
  return nb::tuple(all);
}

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

void define_backward(nb::module_& module) {
  const auto define = [&](const char* name, auto function) {
    module.def(name, function, nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg(),
               nb::arg());
  };
  define("attention_backward", differentiate<false>);
  define("reference_backward", differentiate<true>);
  module.def("refusal", refusal);
}

}  // namespace foveal::python
