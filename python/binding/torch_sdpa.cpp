// `scaled_dot_product_attention` on tensors of four axes, called by name or through the switch.
#include "backward.hpp"
#include "errors.hpp"
#include "torch.hpp"

namespace foveal::python {
namespace {

/// How a result lies in memory: as the query does, contiguous, or with tokens before heads.
enum class Order { query, heads, tokens };

/// False unless the tensors have four axes and one dtype, and need no broadcasting.
bool read(Arrays& arrays, const SdpaArguments& given, Call& call) {
  call.q = swap_heads(arrays.view({"query"}, given.query));
  call.k = swap_heads(arrays.view({"key"}, given.key));
  call.v = swap_heads(arrays.view({"value"}, given.value));
  call.q_start = std::int64_t{0};
  call.causal = given.is_causal.is(Py_True);
  if (!given.scale.is_none()) call.scale = PyFloat_AsDouble(given.scale.ptr());
  if (const std::optional<Tensor> mask = arrays.view_given({"attn_mask"}, given.mask)) {
    (mask->dtype == DType::boolean ? call.mask : call.bias) = mask;
  }
  const auto is_like_q = [&](const Tensor& x) { return x.rank == 4 && x.dtype == call.q.dtype; };
  return call.q.rank == 4 && is_like_q(call.k) && is_like_q(call.v) && call.q.dtype != DType::fp8 &&
         (call.q.shape[2] == call.k.shape[2] || is_true(given.enable_gqa));
}

/// The result of PyTorch's fused kernel follows the query. Its other results are contiguous.
Order order_on_host(const Call& call) {
  const std::optional<Tensor>& mask = call.mask ? call.mask : call.bias;
  if (mask && mask->rank == 3 && call.q.device.kind == DeviceKind::cpu) return Order::heads;
  const bool is_fused = call.k.shape == call.v.shape && call.k.shape[1] > 0 &&
                        call.q.strides[3] == 1 && call.k.strides[3] == 1 && call.v.strides[3] == 1;
  return is_fused ? Order::query : Order::heads;
}

/// Asking PyTorch costs a fifth of a small call, so it is not asked about those that its flash
/// attention takes on every GPU from Ampere on.
Order order_on_device(const Call& call, const SdpaArguments& given, nb::handle ask) {
  const bool is_flash = call.q.device.kind == DeviceKind::cuda && call.q.dtype != DType::f32 &&
                        given.mask.is_none() && call.q.shape[3] <= 128 &&
                        (!call.causal || call.q.shape[1] == call.k.shape[1]);
  if (is_flash && order_on_host(call) == Order::query) return Order::query;
  const nb::object answer =
      ask(given.query, given.key, given.value, given.mask, 0.0, given.is_causal, given.enable_gqa);
  const auto order = nb::cast<std::string_view>(answer);
  return order == "query" ? Order::query : order == "heads" ? Order::heads : Order::tokens;
}

/// Its array is [b, h, sq, dv], and its tensor [b, sq, h, dv].
Result allocate_result(Arrays& arrays, const Call& call, nb::handle query, Order order) {
  const auto [b, sq, h, d] = call.q.shape;
  if (order == Order::tokens) {
    const Result result = arrays.allocate(call.q.dtype, std::array{b, sq, h, call.v.shape[3]});
    return {result.array.attr("transpose")(1, 2), result.tensor};
  }
  Result result = order == Order::query
                      ? arrays.allocate_like(query)
                      : arrays.allocate(call.q.dtype, std::array{b, h, sq, call.v.shape[3]});
  result.tensor = swap_heads(result.tensor);
  return result;
}

}  // namespace

nb::object EagerTorch::sdpa(const SdpaArguments& given, nb::handle order_on_gpu) const {
  const TorchState::Tensors tensors = {given.query, given.key, given.value, given.mask};
  if (!PyBool_Check(given.is_causal.ptr()) ||
      !(given.scale.is_none() || PyFloat_Check(given.scale.ptr())) || !torch_.passes(tensors)) {
    return nb::none();
  }
  const bool is_switch = order_on_gpu.is_valid();
  if (is_switch && !is_true(given.query.attr(is_cpu_)) && !is_true(given.query.attr(is_cuda_))) {
    return nb::none();
  }
  const bool trains = torch_.trains(tensors);
  const bool trains_mask = trains && torch_.trains({given.mask});
  Arrays arrays(Arrays::Tensors::screened);
  Call call;
  std::optional<CheckedCall> checked;
  const bool is_usual = accepts([&] {
    if (!read(arrays, given, call) || torch_.casts(given.query, call.q.device)) return false;
    checked.emplace(call);
    // PyTorch may have a backward pass where Foveal has none.
    if (is_switch && trains) plan_backward(call, trains_mask);
    return true;
  });
  if (!is_usual) return nb::none();

  const bool is_host = call.q.device.kind == DeviceKind::cpu;
  const Order order =
      is_switch && !is_host ? order_on_device(call, given, order_on_gpu) : order_on_host(call);
  // Without a fused kernel PyTorch saves no result, so a program may change it.
  if (is_switch && trains && (order == Order::heads || (is_host && trains_mask))) return nb::none();
  const Result out = allocate_result(arrays, call, given.query, order);
  call.out = out.tensor;
  Result lse;
  if (trains) {
    lse = arrays.allocate(DType::f32, call.q.sizes().first(3));
    call.lse = lse.tensor;
  }
  try {
    torch_.run(arrays, call.q.device,
               [&](const Context& context) { std::move(*checked).attention(context); });
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::unsupported) throw;
    return nb::none();
  }
  if (!trains) return out.array;

  nb::dict constants;
  nb::dict options;
  constants["q_start"] = 0;
  if (call.causal) constants["causal"] = true;
  if (call.scale) constants["scale"] = given.scale;
  if (!given.mask.is_none()) options[call.mask ? "mask" : "bias"] = given.mask;
  return record_(nb::make_tuple(out.array, lse.array, constants, options, /*is_sdpa=*/true),
                 given.query, given.key, given.value, trains_mask ? given.mask : nb::none(),
                 nb::none());
}

nb::object EagerTorch::switched(nb::handle otherwise, nb::handle order_on_gpu,
                                const SdpaArguments& given, double dropout) const {
  if (dropout == 0 && is_true(is_flash_enabled_())) {
    if (nb::object out = sdpa(given, order_on_gpu); !out.is_none()) return out;
  }
  return otherwise(given.query, given.key, given.value, given.mask, dropout, given.is_causal,
                   given.scale, given.enable_gqa);
}

}  // namespace foveal::python
