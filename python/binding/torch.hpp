// PyTorch's usual eager calls, whose translation in Python would cost more than a small call.
// Each returns None for what is unusual or wrong, and the Python adapter then serves or refuses it.
#pragma once

#include "options.hpp"
#include "torch_state.hpp"

namespace foveal::python {

/// The arguments of `scaled_dot_product_attention` without dropout.
struct SdpaArguments {
  nb::handle query;
  nb::handle key;
  nb::handle value;
  nb::handle mask;
  nb::handle is_causal;
  nb::handle scale;
  nb::handle enable_gqa;
};

class EagerTorch {
 public:
  /// `record` is the autograd node of foveal/_eager.py.
  EagerTorch(nb::handle torch, std::uintptr_t parallel, nb::handle record);

  /// `foveal.attention`. `heads_first` is the order of the result in memory.
  nb::object attention(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options,
                       bool heads_first) const;

  /// The five gradients of a recorded call. `given` is as for `attention_backward`.
  nb::object backward(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options,
                      const nb::tuple& given, bool is_sdpa) const;

  /// `flash_attn_with_kvcache`. `options` has the lengths before the new tokens. Unless
  /// `queries_move`, all queries are rotated at the first new position.
  nb::object decode(nb::handle q, nb::handle k_cache, nb::handle v_cache, const nb::dict& options,
                    nb::handle k, nb::handle v, nb::handle cos, nb::handle sin, bool interleaved,
                    bool queries_move) const;

  /// With `order_on_gpu`, which is the switch's, it stands in for PyTorch's own kernel.
  nb::object sdpa(const SdpaArguments& given, nb::handle order_on_gpu = {}) const;

  /// The switch's kernel. `otherwise` gets the calls that `sdpa` hands back.
  nb::object switched(nb::handle otherwise, nb::handle order_on_gpu, const SdpaArguments& given,
                      double dropout) const;

 private:
  TorchState torch_;
  nb::object record_;
  nb::object is_flash_enabled_;
  nb::object is_cpu_ = interned("is_cpu");
  nb::object is_cuda_ = interned("is_cuda");
};

void define_torch(nb::module_& module);

}  // namespace foveal::python
