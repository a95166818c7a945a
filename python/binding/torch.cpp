#include "torch.hpp"

#include "attention.hpp"
#include "backward.hpp"
#include "errors.hpp"

namespace foveal::python {
namespace {

/// Whether an option's value can hold no tensor that autograd has to know of.
bool is_constant(std::string_view name, nb::handle value) {
  PyObject* x = value.ptr();
  return PyBool_Check(x) || PyLong_CheckExact(x) || PyFloat_Check(x) || PyUnicode_Check(x) ||
         name == "window" || name == "step" || name == "block_mask";
}

/// Fills the call's lengths on the host, where planning checks them. A lack of room is left for
/// `append` to name.
void count_keys(const Tensor& before, std::int64_t added, const Call& call) {
  const std::int64_t room = call.k.shape[1] * (call.page_table ? call.page_table->shape[1] : 1);
  for (std::int64_t i = 0; i < before.shape[0]; ++i) {
    const std::int64_t old = static_cast<const std::int32_t*>(before.data)[i * before.strides[0]];
    static_cast<std::int32_t*>(call.kv_lengths->data)[i] =
        static_cast<std::int32_t>(std::clamp<std::int64_t>(old + added, 0, room));
  }
}

}  // namespace

EagerTorch::EagerTorch(nb::handle torch, std::uintptr_t parallel, nb::handle record)
    : torch_(torch, parallel),
      record_(nb::borrow(record)),
      is_flash_enabled_(torch.attr("_C").attr("_get_flash_sdp_enabled")) {}

nb::object EagerTorch::attention(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options,
                                 bool heads_first) const {
  if (!torch_.passes({q, k, v}) || torch_.is_autocast_enabled()) return nb::none();
  nb::handle bias = Py_None;
  nb::handle sinks = Py_None;
  for (const auto [key, value] : options) {
    if (value.is_none()) continue;
    const auto name = nb::cast<std::string_view>(key);
    if (is_constant(name, value)) continue;
    if (!torch_.is_plain(value)) return nb::none();
    if (!torch_.trains({value})) continue;
    if (name != "bias" && name != "sinks") return nb::none();
    (name == "bias" ? bias : sinks) = value;
  }
  const bool trains = torch_.trains({q, k, v, bias, sinks});
  std::optional<Request> request;
  const bool is_usual = accepts([&] {
    request.emplace(q, k, v, options, Arrays::Tensors::screened);
    return !trains || !(request->out || request->call.out_format || request->defers_nvfp4);
  });
  if (!is_usual) return nb::none();

  TorchState::Threads threads(torch_, request->call.q.device);
  request->threads = threads.pool();
  request->is_heads_first = heads_first;
  request->return_lse |= trains;
  nb::object results = call_attention(*request);
  if (!trains) return results;

  nb::dict constants;
  nb::dict arrays;
  for (const auto [name, value] : options) {
    if (value.is_none()) continue;
    // The caller may change a list before the backward pass.
    const nb::object kept = PyList_Check(value.ptr()) ? nb::tuple(value) : nb::borrow(value);
    (is_constant(nb::cast<std::string_view>(name), value) ? constants : arrays)[name] = kept;
  }
  return record_(nb::make_tuple(results[0], results[1], constants, arrays, /*is_sdpa=*/false), q, k,
                 v, bias, sinks);
}

nb::object EagerTorch::backward(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options,
                                const nb::tuple& given, bool is_sdpa) const {
  if (torch_.is_grad_enabled() || !torch_.passes({q, k, v, given[0], given[2], given[3]})) {
    return nb::none();
  }
  std::optional<BackwardRequest> request;
  // `is_grads_batched` makes gradients that have no memory of their own.
  const bool is_usual = accepts([&] {
    request.emplace(q, k, v, options, given, is_sdpa ? Caller::sdpa : Caller::autograd);
    return true;
  });
  if (!is_usual) return nb::none();
  TorchState::Threads threads(torch_, request->forward.call.q.device);
  request->forward.threads = threads.pool();
  try {
    return request->compute();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::unsupported) throw;
    return nb::none();
  }
}

nb::object EagerTorch::decode(nb::handle q, nb::handle k_cache, nb::handle v_cache,
                              const nb::dict& options, nb::handle k, nb::handle v, nb::handle cos,
                              nb::handle sin, bool interleaved, bool queries_move) const {
  const TorchState::Tensors tensors = {q, k_cache, v_cache, k, v, cos, sin};
  if (!torch_.passes(tensors) || torch_.trains(tensors)) return nb::none();
  Request request(q, k_cache, v_cache, options, Arrays::Tensors::screened);
  Arrays& arrays = request.arrays;
  Call& call = request.call;
  const std::optional<Tensor> before = call.kv_lengths;
  const Tensor keys = arrays.view({"k"}, k);
  if (call.q.rank != 4 || call.q.dtype == DType::fp8 || call.k.rank != 4 || keys.rank != 4 ||
      !before || before->rank != 1 || before->dtype != DType::i32 ||
      before->device != call.q.device) {
    return nb::none();
  }
  call.kv_lengths = arrays.scratch(DType::i32, before->sizes());
  if (call.q.device.kind == DeviceKind::cpu) count_keys(*before, keys.shape[1], call);
  // Planning refuses a bad call before the cache is written.
  workspace_bytes(call);

  Append tokens;
  tokens.k_cache.data = arrays.view({"k_cache"}, k_cache, Arrays::Access::write);
  tokens.v_cache = Cache{arrays.view({"v_cache"}, v_cache, Arrays::Access::write)};
  tokens.k = keys;
  tokens.v = arrays.view({"v"}, v);
  tokens.kv_lengths = before;
  tokens.new_lengths = call.kv_lengths;
  tokens.page_table = call.page_table;
  if (!cos.is_none()) {
    tokens.rotary = {arrays.view({"rotary_cos"}, cos), arrays.view({"rotary_sin"}, sin),
                     interleaved};
    tokens.q = call.q;
    tokens.q_out = call.q = arrays.scratch(call.q.dtype, call.q.sizes());
    if (!queries_move && call.q.shape[1] > 1) {
      Tensor& positions = tokens.q_positions.emplace(*before);
      positions.rank = 2;
      positions.shape[1] = call.q.shape[1];
      positions.strides[1] = 0;
    }
  }
  const auto [b, sq, h, d] = call.q.shape;
  const Result out = arrays.allocate(call.q.dtype, std::array{b, sq, h, call.v.shape[3]});
  call.out = out.tensor;
  torch_.run(arrays, call.q.device, [&](const Context& context) {
    append(tokens, context);
    foveal::attention(call, context);
  });
  return out.array;
}

void define_torch(nb::module_& module) {
  using nb::arg;
  using nb::handle;
  const auto sdpa = [](const EagerTorch& torch, handle query, handle key, handle value, handle mask,
                       handle is_causal, handle scale, handle enable_gqa) {
    return torch.sdpa({query, key, value, mask, is_causal, scale, enable_gqa});
  };
  const auto switched = [](const EagerTorch& torch, handle otherwise, handle order_on_gpu,
                           handle query, handle key, handle value, handle mask, double dropout,
                           handle is_causal, handle scale, handle enable_gqa) {
    return torch.switched(otherwise, order_on_gpu,
                          {query, key, value, mask, is_causal, scale, enable_gqa}, dropout);
  };
  const auto any = arg().none();
  nb::class_<EagerTorch>(module, "EagerTorch")
      .def(nb::init<handle, std::uintptr_t, handle>())
      .def("attention", &EagerTorch::attention, any, any, any, any, any)
      .def("backward", &EagerTorch::backward)
      .def("decode", &EagerTorch::decode, any, any, any, any, any, any, any, any, any, any)
      .def("sdpa", sdpa, any, any, any, any, any, any, any)
      .def("switched", switched, arg("otherwise"), arg("order_on_gpu"), arg("query"), arg("key"),
           arg("value"), arg("attn_mask") = nb::none(), arg("dropout_p") = 0.0,
           arg("is_causal") = false, arg("scale") = nb::none(), arg("enable_gqa") = false);
}

}  // namespace foveal::python
