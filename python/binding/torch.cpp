// PyTorch's usual eager calls, whose translation in Python would cost more than a small call.
// Whatever is unusual or wrong is handed back, and the Python adapter then serves or refuses it.
#include "torch.hpp"

#include <algorithm>
#include <bit>

#include "errors.hpp"
#include "openmp.hpp"
#include "options.hpp"

namespace foveal::python {
namespace {

bool is_true(nb::handle value) { return PyObject_IsTrue(value.ptr()) == 1; }

/// [b, h, s, d] as [b, s, h, d].
Tensor tokens_first(Tensor x) {
  std::swap(x.shape[1], x.shape[2]);
  std::swap(x.strides[1], x.strides[2]);
  return x;
}

/// Whether PyTorch would run a fused kernel, whose result has its axes in the query's order.
bool follows_query(const Call& call) {
  const std::optional<Tensor>& mask = call.mask ? call.mask : call.bias;
  if (mask && mask->rank == 3 && call.q.device.kind == DeviceKind::cpu) return false;
  return call.k.shape == call.v.shape && call.k.shape[1] > 0 && call.q.strides[3] == 1 &&
         call.k.strides[3] == 1 && call.v.strides[3] == 1;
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

class EagerTorch {
 public:
  /// `parallel` is the address of PyTorch's `GOMP_parallel`, or 0.
  EagerTorch(nb::handle torch, std::uintptr_t parallel)
      : tensor_type_(torch.attr("Tensor")),
        is_grad_enabled_(torch.attr("is_grad_enabled")),
        get_num_threads_(torch.attr("get_num_threads")),
        forward_ad_(torch.attr("autograd").attr("forward_ad")),
        parallel_(std::bit_cast<OpenMpPool::Parallel>(parallel)) {
    for (const char* name : {"_is_any_autocast_enabled", "_is_tracing", "_len_torch_dispatch_stack",
                             "_are_functorch_transforms_active"}) {
      interceptors_.emplace_back(torch.attr("_C").attr(name));
    }
  }

  /// `scaled_dot_product_attention` into `out` or a new tensor, or else None.
  nb::object sdpa(nb::handle query, nb::handle key, nb::handle value, nb::handle mask,
                  nb::handle is_causal, nb::handle scale, nb::handle enable_gqa,
                  nb::handle out) const {
    if (!PyBool_Check(is_causal.ptr()) || !(scale.is_none() || PyFloat_Check(scale.ptr())) ||
        !skips_dispatcher({query, key, value, mask})) {
      return nb::none();
    }
    Arrays arrays;
    Call call;
    std::optional<CheckedCall> checked;
    try {
      if (!read_sdpa(arrays, query, key, value, mask, is_true(enable_gqa), call)) return nb::none();
      call.causal = is_causal.is(Py_True);
      if (!scale.is_none()) call.scale = PyFloat_AsDouble(scale.ptr());
      checked.emplace(call);
    } catch (const Error&) {
      return nb::none();
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_TypeError) && !error.matches(PyExc_ValueError)) throw;
      return nb::none();
    }
    const auto [b, sq, h, d] = call.q.shape;
    const Result result =
        !out.is_none() ? Result{nb::borrow(out), arrays.view({"out"}, out)}
        : follows_query(call)
            ? arrays.allocate_like_first()
            : arrays.allocate(call.q.dtype, std::array{b, h, sq, call.v.shape[3]});
    call.out = tokens_first(result.tensor);
    try {
      run(arrays, call.q.device,
          [&](const Context& context) { std::move(*checked).attention(context); });
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::unsupported) throw;
      return nb::none();
    }
    return result.array;
  }

  /// `flash_attn_with_kvcache`, or else None. `options` has the lengths before the new tokens.
  /// Unless `queries_move`, all queries are rotated at the first new position.
  nb::object decode(nb::handle q, nb::handle k_cache, nb::handle v_cache, const nb::dict& options,
                    nb::handle k, nb::handle v, nb::handle cos, nb::handle sin, bool interleaved,
                    bool queries_move) const {
    if (!skips_dispatcher({q, k_cache, v_cache, k, v, cos, sin})) return nb::none();
    Request request(q, k_cache, v_cache, options);
    Arrays& arrays = request.arrays;
    Call& call = request.call;
    const std::optional<Tensor> before = call.kv_lengths;
    const Tensor keys = arrays.view({"k"}, k);
    if (call.q.rank != 4 || call.q.dtype == DType::fp8 || call.k.rank != 4 || keys.rank != 4 ||
        !before || before->rank != 1 || before->dtype != DType::i32 ||
        before->device != call.q.device) {
      return nb::none();
    }
    const Result lengths = arrays.allocate(DType::i32, before->sizes());
    call.kv_lengths = lengths.tensor;
    if (call.q.device.kind == DeviceKind::cpu) count_keys(*before, keys.shape[1], call);
    // Planning refuses a bad call before the cache is written.
    workspace_bytes(call);

    Append tokens;
    tokens.k_cache.data = arrays.view({"k_cache"}, k_cache, Arrays::Access::write);
    tokens.v_cache = Cache{arrays.view({"v_cache"}, v_cache, Arrays::Access::write)};
    tokens.k = keys;
    tokens.v = arrays.view({"v"}, v);
    tokens.kv_lengths = before;
    tokens.new_lengths = lengths.tensor;
    tokens.page_table = call.page_table;
    Result turned;
    if (!cos.is_none()) {
      tokens.rotary = {arrays.view({"rotary_cos"}, cos), arrays.view({"rotary_sin"}, sin),
                       interleaved};
      turned = arrays.allocate(call.q.dtype, call.q.sizes());
      tokens.q = call.q;
      tokens.q_out = call.q = turned.tensor;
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
    run(arrays, call.q.device, [&](const Context& context) {
      append(tokens, context);
      attention(call, context);
    });
    return out.array;
  }

 private:
  /// On PyTorch's threads.
  template <class Work>
  void run(Arrays& arrays, Device device, const Work& work) const {
    std::optional<OpenMpPool> pool;
    if (device.kind == DeviceKind::cpu && parallel_ != nullptr) {
      pool.emplace(parallel_, nb::cast<int>(get_num_threads_()));
    }
    arrays.run([&](Context& context) {
      if (pool) context.threads = pool->if_usable();
      work(context);
    });
  }

  /// Whether PyTorch's dispatcher would only pass these on. None counts as a plain tensor.
  [[nodiscard]] bool skips_dispatcher(std::initializer_list<nb::handle> tensors) const {
    bool requires_grad = false;
    for (const nb::handle x : tensors) {
      if (x.is_none()) continue;
      if (!x.type().is(tensor_type_)) return false;
      requires_grad |= nb::getattr(x, requires_grad_).is(Py_True);
    }
    if (requires_grad && is_true(is_grad_enabled_())) return false;
    if (nb::cast<int>(nb::getattr(forward_ad_, current_level_)) >= 0) return false;
    return std::ranges::none_of(interceptors_, [](nb::handle is_on) { return is_true(is_on()); });
  }

  /// False unless the tensors have four axes and one dtype, and need no broadcasting.
  static bool read_sdpa(Arrays& arrays, nb::handle query, nb::handle key, nb::handle value,
                        nb::handle mask, bool has_groups, Call& call) {
    call.q = tokens_first(arrays.view({"query"}, query));
    call.k = tokens_first(arrays.view({"key"}, key));
    call.v = tokens_first(arrays.view({"value"}, value));
    call.q_start = std::int64_t{0};
    if (const std::optional<Tensor> given = arrays.view_given({"attn_mask"}, mask)) {
      (given->dtype == DType::boolean ? call.mask : call.bias) = given;
    }
    const auto is_like_q = [&](const Tensor& x) { return x.rank == 4 && x.dtype == call.q.dtype; };
    return call.q.rank == 4 && is_like_q(call.k) && is_like_q(call.v) &&
           call.q.dtype != DType::fp8 && (has_groups || call.q.shape[2] == call.k.shape[2]);
  }

  static nb::object interned(const char* name) {
    return nb::steal(PyUnicode_InternFromString(name));
  }

  nb::object tensor_type_;
  nb::object is_grad_enabled_;
  nb::object get_num_threads_;
  nb::object forward_ad_;
  /// Each tells whether something wants to see PyTorch's operators.
  std::vector<nb::object> interceptors_;
  OpenMpPool::Parallel parallel_;
  nb::object requires_grad_ = interned("requires_grad");
  nb::object current_level_ = interned("_current_level");
};

}  // namespace

void define_torch(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<EagerTorch>(module, "EagerTorch")
      .def(nb::init<nb::handle, std::uintptr_t>())
      .def("sdpa", &EagerTorch::sdpa, any, any, any, any, any, any, any, any)
      .def("decode", &EagerTorch::decode, any, any, any, any, any, any, any, any, any, any);
}

}  // namespace foveal::python
